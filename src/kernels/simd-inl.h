// Compiled once for each Highway target, hence the toggling guard.
#if defined(SPARSESYNC_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSESYNC_KERNELS_SIMD_INL_H
#undef SPARSESYNC_KERNELS_SIMD_INL_H
#else
#define SPARSESYNC_KERNELS_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

// The fallback target runs only the plain loops, which makes it a reference for the others.
#undef SPARSESYNC_VECTORS
#define SPARSESYNC_VECTORS (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Of bits that are not all zero. std::countr_zero would branch on that, even where the CPU need
// not.
HWY_INLINE std::uint32_t lowest_bit(std::uint64_t bits) {
  return static_cast<std::uint32_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(bits));
}

#if SPARSESYNC_VECTORS
// Through bytes, because tensors need not be aligned even to their own cells.
template <typename D>
HWY_INLINE hn::Vec<D> load_vector(D d, const std::uint8_t* data) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<std::uint8_t, D>(), data));
}

template <typename D>
HWY_INLINE std::uint64_t mask_bits(D d, hn::Mask<D> mask) {
  std::uint64_t bits = 0;
  hn::StoreMaskBits(d, mask, reinterpret_cast<std::uint8_t*>(&bits));
  return bits;
}

// The hardware prefetcher stops at each page, and while a kernel works on cached data.
HWY_INLINE void prefetch_ahead(const std::uint8_t* data, std::size_t bytes) {
  constexpr std::uintptr_t kDistanceBytes = 8192;
  for (std::size_t line = 0; line < bytes; line += 64) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data) + kDistanceBytes + line;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor's end.
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
  }
}
#endif

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
