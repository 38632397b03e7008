#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "sparsesync/bytes.h"

namespace sparsesync {

static_assert(std::endian::native == std::endian::little,
              "tensors and the format are little-endian");

// The index-th T of memory that need not be aligned.
template <typename T>
T load(const std::uint8_t* data, std::size_t index = 0) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(std::uint8_t* data, std::size_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

// Room for `count` items in scratch memory. It never shrinks, so reuse costs nothing.
template <typename T>
T* room_for(std::vector<T>& scratch, std::size_t count) {
  if (scratch.size() < count) scratch.resize(count);
  return scratch.data();
}

// Calls `visit` with a value of the unsigned type that is `cell_bytes` wide.
template <typename Visit>
decltype(auto) with_cell_type(std::size_t cell_bytes, Visit&& visit) {
  if (cell_bytes == 2) return visit(std::uint16_t{});
  if (cell_bytes == 4) return visit(std::uint32_t{});
  if (cell_bytes == 1) return visit(std::uint8_t{});
  return visit(std::uint64_t{});
}

inline Bytes bytes_of(std::string_view text) {
  return {reinterpret_cast<const std::uint8_t*>(text.data()), text.size()};
}

inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace sparsesync
