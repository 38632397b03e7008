#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "sparsesync/tensor.h"
#include "tensor/cell_format.h"

namespace sparsesync {

inline constexpr std::size_t kDTypeCount = 22;

CellFormat cell_format(DType dtype);
int element_bits(DType dtype);
inline std::size_t cell_bytes(DType dtype) {
  return cell_format(dtype).bytes;
}

// Throws unless a tensor of this name, dtype and shape is valid and within the limits.
void require_valid_tensor(std::string_view name, DType dtype, const Shape& shape);

// The shape in cells. Packed rows that do not end on a byte are flattened into one.
Shape cell_shape(DType dtype, const Shape& shape);
// The product of a valid shape.
std::uint64_t volume(const Shape& shape);
std::uint64_t tensor_bytes(DType dtype, const Shape& shape);

std::string describe(const Shape& shape);
std::string describe(DType dtype, const Shape& shape);

}  // namespace sparsesync
