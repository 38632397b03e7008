#include "kernels/cast.h"

#include <algorithm>
#include <array>

#include "base/raw.h"
#include "kernels/widen.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cast.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

// Rounding is done in integers: Highway's own demotions differ between its releases and targets.
HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

constexpr std::int32_t kInfinity = 0x7F800000;

template <typename V>
HWY_INLINE V shift_right_to_even(V value, V shift) {
  const hn::DFromV<V> d;
  const V one = hn::Set(d, 1);
  const V almost_half = hn::Sub(hn::Shl(one, hn::Sub(shift, one)), one);
  const V is_odd = hn::And(hn::Shr(value, shift), one);
  return hn::Shr(hn::Add(value, hn::Add(almost_half, is_odd)), shift);
}

// Magnitudes fit a signed lane, whose comparisons are cheaper.
template <typename V>
HWY_INLINE auto exceeds(V magnitude, std::int32_t bound) {
  const hn::DFromV<V> d;
  const hn::RebindToSigned<decltype(d)> as_signed;
  return hn::RebindMask(d, hn::Gt(hn::BitCast(as_signed, magnitude), hn::Set(as_signed, bound)));
}

template <typename V>
HWY_INLINE V to_bf16(V bits) {
  const hn::DFromV<V> d;
  const V is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  const V rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(hn::Set(d, 0x7FFF), is_odd)));
  const auto is_nan = exceeds(hn::And(bits, hn::Set(d, 0x7FFFFFFF)), kInfinity);
  return hn::IfThenElse(is_nan, hn::Set(d, 0xFFFF), rounded);
}

template <typename V>
HWY_INLINE V to_f16(V bits) {
  constexpr std::uint32_t kSmallestNormalExponent = 113;
  const hn::DFromV<V> d;
  const V magnitude = hn::And(bits, hn::Set(d, 0x7FFFFFFF));
  // Below F16's normal range, the implicit one comes out and is shifted further. Below 2^-26
  // everything rounds to zero, so the exponent can stop there.
  const V exponent = hn::Min(hn::ShiftRight<23>(magnitude), hn::Set(d, kSmallestNormalExponent));
  const V rebased = hn::Add(hn::Sub(magnitude, hn::ShiftLeft<23>(exponent)), hn::Set(d, 1U << 23));
  const V shift =
      hn::Sub(hn::Set(d, kSmallestNormalExponent + 13), hn::Max(exponent, hn::Set(d, 100)));
  const V finite = hn::Min(shift_right_to_even(rebased, shift), hn::Set(d, 0x7C00));
  const V nan =
      hn::Or(hn::And(hn::ShiftRight<13>(magnitude), hn::Set(d, 0x3FF)), hn::Set(d, 0x7E00));
  const V sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 0x8000));
  return hn::Or(sign, hn::IfThenElse(exceeds(magnitude, kInfinity), nan, finite));
}

template <DType kTo, typename V>
HWY_INLINE V narrow(V bits) {
  return kTo == DType::kBF16 ? to_bf16(bits) : to_f16(bits);
}

#if SPARSESYNC_VECTORS
template <DType kTo>
HWY_INLINE void narrow_two_vectors(const std::uint8_t* in, std::uint8_t* out) {
  const hn::ScalableTag<std::uint32_t> wide;
  const hn::ScalableTag<std::uint16_t> half;
  const hn::ScalableTag<std::uint8_t> bytes;
  const auto low = hn::BitCast(half, narrow<kTo>(load_vector(wide, in)));
  const auto high = hn::BitCast(half, narrow<kTo>(load_vector(wide, in + hn::Lanes(bytes))));
  hn::StoreU(hn::BitCast(bytes, hn::ConcatEven(half, high, low)), bytes, out);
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

template <DType kTo>
void narrow_all(const std::uint8_t* cells, std::size_t count, std::uint8_t* out) {
  const std::size_t step = hn::Lanes(hn::ScalableTag<std::uint16_t>());
  std::size_t i = 0;
  for (; i + step <= count; i += step) {
    prefetch_ahead(cells + 4 * i, 4 * step);
    narrow_two_vectors<kTo>(cells + 4 * i, out + 2 * i);
  }
  if (i == count) return;
  // The rest is padded, because Highway 1.0.3 shifts a vector of one lane wrongly on x86.
  std::array<std::uint8_t, 2 * HWY_MAX_BYTES> rest{};
  std::memcpy(rest.data(), cells + 4 * i, 4 * (count - i));
  narrow_two_vectors<kTo>(rest.data(), rest.data());
  std::memcpy(out + 2 * i, rest.data(), 2 * (count - i));
}
#else
template <DType kTo>
void narrow_all(const std::uint8_t* cells, std::size_t count, std::uint8_t* out) {
  const hn::CappedTag<std::uint32_t, 1> one;
  for (std::size_t i = 0; i < count; ++i) {
    const auto narrowed = narrow<kTo>(hn::Set(one, load<std::uint32_t>(cells, i)));
    store(out, i, static_cast<std::uint16_t>(hn::GetLane(narrowed)));
  }
}
#endif

void narrow_f32(const std::uint8_t* cells, std::size_t count, DType to, std::uint8_t* out) {
  (to == DType::kBF16 ? narrow_all<DType::kBF16> : narrow_all<DType::kF16>)(cells, count, out);
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {
namespace {

HWY_EXPORT(narrow_f32);

std::uint32_t f32_bits(DType from, const std::uint8_t* cells, std::size_t index) {
  if (from == DType::kF64) return f32_of_f64(load<std::uint64_t>(cells, index));
  const std::uint32_t bits = load<std::uint16_t>(cells, index);
  return from == DType::kBF16 ? bits << 16 : f32_of_f16(bits);
}

}  // namespace

void widen_cells(DType from, const std::uint8_t* cells, std::size_t count, std::uint8_t* out) {
  for (std::size_t i = 0; i < count; ++i) store(out, i, f32_bits(from, cells, i));
}

void cast_cells(DType from, const std::uint8_t* cells, std::size_t count, DType to,
                std::uint8_t* out) {
  if (from == DType::kF32) return HWY_DYNAMIC_DISPATCH(narrow_f32)(cells, count, to, out);
  std::array<std::uint8_t, 4096> wide;
  for (std::size_t first = 0; first < count; first += wide.size() / 4) {
    const std::size_t strip = std::min(wide.size() / 4, count - first);
    widen_cells(from, cells + first * (from == DType::kF64 ? 8 : 2), strip, wide.data());
    HWY_DYNAMIC_DISPATCH(narrow_f32)(wide.data(), strip, to, out + 2 * first);
  }
}

}  // namespace sparsesync::kernels
#endif
