#pragma once

#include <cstddef>
#include <cstdint>

#include "tensor/dtype.h"

namespace sparsesync::kernels {

// Writes one bit for each cell, set where the two sides differ, in whole 64-bit words. Writes each
// old exponent too, unless `exponents` is null.
void compare_cells(const CellFormat& format, const std::uint8_t* old_cells,
                   const std::uint8_t* new_cells, std::size_t count, std::uint64_t* changed,
                   std::uint8_t* exponents);

void extract_exponents(const CellFormat& format, const std::uint8_t* cells, std::size_t count,
                       std::uint8_t* exponents);

inline constexpr std::size_t kListSlack = 2;

// Lists `first` plus the index of each set bit, and returns how many there are. It may write
// kListSlack entries past them.
std::size_t list_set_bits(const std::uint64_t* words, std::size_t word_count, std::uint32_t first,
                          std::uint32_t* positions);

}  // namespace sparsesync::kernels
