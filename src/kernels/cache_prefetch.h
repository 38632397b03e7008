#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/raw.h"

namespace sparsesync::kernels {

// Keeps memory busy all through the passes over a chunk. Fetching only in the first pass would
// make it wait, and leave memory idle in the others. The next chunk mostly follows this one, and a
// wrong guess costs only time.
class CachePrefetch {
 public:
  // Each pass calls fetch() once for this many bytes of the chunk.
  static constexpr std::size_t kPaceBytes = 128;

  // For one pass.
  explicit CachePrefetch(Bytes cells) : CachePrefetch(cells, 1, 0) {}

  // For `first` passes that go through the cells in step, and then `later` ones.
  CachePrefetch(Bytes cells, std::size_t first, std::size_t later)
      : one_(stream(cells, cells.size(), first, later)), two_{one_.address + 64, one_.pace} {}
  // The same, where the first passes also read `given`.
  CachePrefetch(Bytes cells, Bytes given, std::size_t first, std::size_t later)
      : one_(stream(cells, cells.size(), first, later)),
        two_(stream(given, cells.size(), first, later)) {}

  void fetch() {
    one_.fetch();
    two_.fetch();
  }

 private:
  static constexpr std::size_t kLeadBytes = 4096;

  struct Stream {
    std::uintptr_t address;
    std::size_t pace;

    void fetch() {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor's end.
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      address += pace;
    }
  };

  // The later passes fetch the start of the next chunk, so the first ones begin as far in.
  static Stream stream(Bytes cells, std::size_t paced_bytes, std::size_t first, std::size_t later) {
    const std::size_t shares = first + later;
    const std::uintptr_t start =
        reinterpret_cast<std::uintptr_t>(cells.data()) + kLeadBytes + cells.size() * later / shares;
    return {start,
            divide_up(kPaceBytes * cells.size(), std::max<std::size_t>(shares * paced_bytes, 1))};
  }

  Stream one_;
  Stream two_;
};

}  // namespace sparsesync::kernels
