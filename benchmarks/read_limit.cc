// How fast one core can read memory. Which way is best differs between CPUs, so the benchmark tries
// each. It is built for the machine that it runs on.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace {

using Line = std::uint64_t __attribute__((vector_size(32)));

// Reads `streams` parts of each array in step. It leaves out a remainder of under 256 bytes.
template <std::size_t kArrays, std::size_t kStreams, bool kPrefetches>
std::uint64_t read(const std::array<const char*, 2>& arrays, std::size_t bytes) {
  const std::size_t part = bytes / kStreams / 64 * 64;
  Line total{};
  for (std::size_t at = 0; at < part; at += 64) {
    for (std::size_t i = 0; i < kArrays * kStreams; ++i) {
      const char* data = arrays[i % kArrays] + i / kArrays * part + at;
      if (kPrefetches) __builtin_prefetch(data + 2048);
      Line low;
      Line high;
      std::memcpy(&low, data, sizeof(Line));
      std::memcpy(&high, data + sizeof(Line), sizeof(Line));
      total ^= low ^ high;
    }
  }
  return total[0] ^ total[1] ^ total[2] ^ total[3];
}

template <std::size_t kArrays>
constexpr std::array kWays = {read<kArrays, 1, false>, read<kArrays, 1, true>,
                              read<kArrays, 2, false>, read<kArrays, 2, true>,
                              read<kArrays, 4, false>, read<kArrays, 4, true>};

}  // namespace

extern "C" [[gnu::visibility("default")]] std::size_t count_ways() {
  return kWays<1>.size();
}

// The XOR of all 64-bit words of `one`, and of `two` unless it is null.
extern "C" [[gnu::visibility("default")]] std::uint64_t read_arrays(std::size_t way,
                                                                    const char* one,
                                                                    const char* two,
                                                                    std::size_t bytes) {
  return (two == nullptr ? kWays<1> : kWays<2>)[way]({one, two}, bytes);
}
