#pragma once

#include <cstdint>
#include <string_view>

#include "base/raw.h"
#include "sparsesync/bytes.h"

namespace sparsesync {

inline void put_bytes(Buffer& out, Bytes bytes) {
  out.insert(out.end(), bytes.begin(), bytes.end());
}

template <typename T>
void put_fixed(Buffer& out, const T& value) {
  out.resize(out.size() + sizeof(T));
  store(out.data() + out.size() - sizeof(T), 0, value);
}

void put_varint(Buffer& out, std::uint64_t value);
// A varint length, then the bytes.
void put_sized(Buffer& out, Bytes bytes);

// Reads untrusted bytes. Every failure is a CorruptError that names `what`, which must outlive it.
class WireReader {
 public:
  WireReader(Bytes bytes, std::string_view what) : rest_(bytes), what_(what) {}

  Bytes bytes(std::uint64_t count);
  Bytes sized() { return bytes(varint()); }
  std::uint64_t varint(std::uint64_t most = UINT64_MAX);
  // The length of a list whose items take at least `item_bytes` each: safe to allocate for.
  std::uint64_t count(std::uint64_t item_bytes = 1);

  template <typename T>
  T fixed() {
    return load<T>(bytes(sizeof(T)).data());
  }

  [[nodiscard]] Bytes rest() const { return rest_; }
  [[nodiscard]] bool at_end() const { return rest_.empty(); }
  void expect_end() const;
  [[noreturn]] void reject(std::string_view why) const;

 private:
  Bytes rest_;
  std::string_view what_;
};

[[noreturn]] void fail_damaged(std::string_view what, std::string_view why);

}  // namespace sparsesync
