// Compiled once for each Highway target, hence the toggling guard.
#if defined(SPARSESYNC_KERNELS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSESYNC_KERNELS_SIMD_INL_H
#undef SPARSESYNC_KERNELS_SIMD_INL_H
#else
#define SPARSESYNC_KERNELS_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "kernels/cache_prefetch.h"

// The fallback target runs only the plain loops, which makes it a reference for the others.
#undef SPARSESYNC_VECTORS
#define SPARSESYNC_VECTORS (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

#undef SPARSESYNC_BMI
#define SPARSESYNC_BMI (HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2)

HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Of bits that are not all zero. std::countr_zero would branch on that, even where the CPU need
// not.
HWY_INLINE std::uint32_t lowest_bit(std::uint64_t bits) {
  return static_cast<std::uint32_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(bits));
}

// The same, but 63 or 64 if no bit is set.
HWY_INLINE std::uint32_t lowest_bit_or_any(std::uint64_t bits) {
#if SPARSESYNC_BMI
  return static_cast<std::uint32_t>(_tzcnt_u64(bits));
#else
  return lowest_bit(bits | std::uint64_t{1} << 63);
#endif
}

// Fetches in step with a loop that takes kStepBytes at a time, and is at `offset`.
template <std::size_t kStepBytes>
HWY_INLINE void keep_pace(CachePrefetch& ahead, std::size_t offset) {
  if (kStepBytes < CachePrefetch::kPaceBytes && offset % CachePrefetch::kPaceBytes != 0) return;
  for (std::size_t done = 0; done < kStepBytes; done += CachePrefetch::kPaceBytes) ahead.fetch();
}

#if SPARSESYNC_VECTORS
// Through bytes, because tensors need not be aligned even to their own cells.
template <typename D>
HWY_INLINE hn::Vec<D> load_vector(D d, const std::uint8_t* data) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<std::uint8_t, D>(), data));
}

// Left alone, GCC loads a vector again for each use.
template <typename V>
HWY_INLINE void keep_in_register([[maybe_unused]] V& vector) {
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(vector.raw));
#endif
}

// Twice CountTrue, for 16-bit lanes. Before AVX-512, counting bytes saves packing the mask.
template <typename D>
HWY_INLINE std::size_t count_true_bytes(D d, hn::Mask<D> mask) {
#if HWY_ARCH_X86 && HWY_TARGET >= HWY_AVX2
  const hn::Repartition<std::uint8_t, D> bytes;
  return hn::CountTrue(bytes, hn::MaskFromVec(hn::BitCast(bytes, hn::VecFromMask(d, mask))));
#else
  return 2 * hn::CountTrue(d, mask);
#endif
}
#endif

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
