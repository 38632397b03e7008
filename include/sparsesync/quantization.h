#pragma once

#include <cstdint>

namespace sparsesync {

// How a publisher turns a matrix into FP8 E4M3 codes and scales.
enum class Quantization : std::uint8_t {
  kFp8Block,       // An FP32 scale for each block of 128 by 128.
  kFp8BlockUe8m0,  // The same, rounded up to a power of two.
  kFp8Channel,     // An FP32 scale for each row.
  kMxfp8,          // A one-byte exponent for each 32 elements of a row.
};

}  // namespace sparsesync
