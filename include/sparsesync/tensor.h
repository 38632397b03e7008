#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sparsesync {

// Every safetensors dtype. The numbers are part of the format.
enum class DType : std::uint8_t {
  kBool = 0,
  kU8 = 1,
  kI8 = 2,
  kU16 = 3,
  kI16 = 4,
  kU32 = 5,
  kI32 = 6,
  kU64 = 7,
  kI64 = 8,
  kF16 = 9,
  kBF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 13,
  kF8E4M3 = 14,
  kF8E5M2 = 15,
  kF8E4M3Fnuz = 16,
  kF8E5M2Fnuz = 17,
  kF8E8M0 = 18,
  kF6E2M3 = 19,
  kF6E3M2 = 20,
  kF4 = 21,
};

// The names that safetensors uses, such as "BF16".
std::string_view dtype_name(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);

using Shape = std::vector<std::int64_t>;

// A *cell* is what memory is addressed in: an element, or a byte of the packed F4 and F6 dtypes.
// A Box is an N-dimensional block of a tensor's cells.
struct Box {
  Shape offset;
  Shape extent;

  friend bool operator==(const Box&, const Box&) = default;
};

// Memory that the caller owns. On the host it need not be aligned.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kBF16;
  Shape shape;         // In cells.
  Shape byte_strides;  // May be negative. Empty means row-major.
  bool writable = true;
};

// A tensor, or a block of one. `shape` and `offset` count elements, as a checkpoint does.
struct Shard {
  std::string name;
  TensorView view;
  std::optional<Shape> shape;  // Of the whole tensor. Absent if the view is the whole tensor.
  Shape offset;                // Empty means zeros.
};

}  // namespace sparsesync
