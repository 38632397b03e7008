#include "base/wire.h"

#include "base/fail.h"

namespace sparsesync {

void put_varint(Buffer& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<std::uint8_t>(value | 0x80));
  out.push_back(static_cast<std::uint8_t>(value));
}

void put_sized(Buffer& out, Bytes bytes) {
  put_varint(out, bytes.size());
  put_bytes(out, bytes);
}

Bytes WireReader::bytes(std::uint64_t count) {
  if (count > rest_.size()) reject("it is cut short");
  const Bytes taken = rest_.first(count);
  rest_ = rest_.subspan(count);
  return taken;
}

std::uint64_t WireReader::varint(std::uint64_t most) {
  std::uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    const auto byte = fixed<std::uint8_t>();
    if (shift == 63 && byte > 1) reject("a number is too long");
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) break;
  }
  if (value > most) reject(fmt::format("a field is {}, above its limit of {}", value, most));
  return value;
}

std::uint64_t WireReader::count(std::uint64_t item_bytes) {
  const std::uint64_t items = varint();
  if (items > rest_.size() / item_bytes) reject("a list is longer than the bytes that hold it");
  return items;
}

void WireReader::expect_end() const {
  if (!at_end()) reject("it has extra bytes at its end");
}

void WireReader::reject(std::string_view why) const {
  fail_damaged(what_, why);
}

void fail_damaged(std::string_view what, std::string_view why) {
  fail<CorruptError>("{} is damaged: {}. Copy or write it again.", what, why);
}

}  // namespace sparsesync
