#include "kernels/gaps.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gaps.cc"
#include <hwy/foreach_target.h>

#include "kernels/simd-inl.h"

// Plain loops, which gain from each target's vectors and bit instructions all the same. They work
// on a copy of the bit stream, which stays in registers where a reference would be reloaded.
HWY_BEFORE_NAMESPACE();
namespace sparsesync::kernels::HWY_NAMESPACE {

// Two codes of this length are written at once.
constexpr unsigned kShortBits = kBitsAtOnce / 2;
constexpr std::size_t kBatch = 128;

struct Codes {
  std::array<std::uint32_t, kBatch> zeros;
  std::array<std::uint32_t, kBatch> tail;  // The bits after the unary part's one.
  std::array<std::uint32_t, kBatch> length;
};

// Of the gaps after each of `count` items. Returns the greatest length.
HWY_INLINE std::uint32_t make_codes(const Divisor divisor, const std::uint32_t* HWY_RESTRICT items,
                                    std::size_t count, Codes& HWY_RESTRICT codes) {
  std::uint32_t longest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const GapCode code = divisor.code_of(items[i + 1] - items[i] - 1);
    codes.zeros[i] = code.zeros;
    codes.tail[i] = code.tail;
    codes.length[i] = code.zeros + 1 + code.tail_bits;
    longest = std::max(longest, codes.length[i]);
  }
  return longest;
}

HWY_INLINE void put_codes(BitWriter& writer, Codes& codes, std::size_t count, bool are_short) {
  std::size_t i = 0;
  if (are_short) {
    std::array<std::uint32_t, kBatch> whole;
    for (std::size_t j = 0; j < count; ++j) whole[j] = (2 * codes.tail[j] + 1) << codes.zeros[j];
    for (; i + 2 <= count; i += 2) {
      writer.put(whole[i] | std::uint64_t{whole[i + 1]} << codes.length[i],
                 codes.length[i] + codes.length[i + 1]);
    }
  }
  for (; i < count; ++i) {
    writer.put_unary_and(codes.zeros[i], codes.tail[i], codes.length[i] - codes.zeros[i] - 1);
  }
}

void put_gaps(BitWriter& writer, const Divisor divisor, std::span<const std::uint32_t> items,
              std::size_t total) {
  BitWriter local = writer;
  Codes codes;
  if (!items.empty()) {
    const std::array<std::uint32_t, 2> start = {UINT32_MAX, items[0]};
    make_codes(divisor, start.data(), 1, codes);
    put_codes(local, codes, 1, false);
  }
  for (std::size_t first = 0; first + 1 < items.size(); first += kBatch) {
    const std::size_t count = std::min(kBatch, items.size() - 1 - first);
    put_codes(local, codes, count, make_codes(divisor, &items[first], count, codes) <= kShortBits);
  }
  local.put_zeros(divisor.closing_zeros(total - (items.empty() ? 0 : items.back() + 1)));
  writer = local;
}

// Stops before a code that is too long to peek at, or that leads past the end.
template <bool kHasThirds>
HWY_INLINE std::uint32_t* take_short_gaps(BitReader& reader, const unsigned order,
                                          std::uint64_t& next, std::size_t total,
                                          std::uint32_t* out) {
  // As many as nearly always fit in one peek.
  const unsigned codes = 42 / (order + (kHasThirds ? 4 : 2));
  for (;;) {
    std::uint64_t bits = reader.peek();
    std::uint64_t used = 0;
    for (unsigned code = 0; code < codes; ++code) {
      std::uint64_t high = lowest_bit_or_any(bits);
      std::uint64_t length = high + 1 + order;
      bits = bits >> 1 >> high % 64;
      if constexpr (kHasThirds) {
        const std::uint64_t is_long = bits % 2;
        high = 3 * high + is_long + (bits / 2 & is_long);
        length += 1 + is_long;
        bits = bits / 2 >> is_long;
      }
      const std::uint64_t item = next + (high << order) + low_bits(bits, order);
      if (item >= total || used + length > kBitsAtOnce) [[unlikely]] {
        reader.skip(used);
        return out;
      }
      *out++ = static_cast<std::uint32_t>(item);
      next = item + 1;
      used += length;
      bits >>= order;
    }
    reader.skip(used);
  }
}

std::span<std::uint32_t> take_gaps(BitReader& reader, const Divisor divisor, std::uint32_t* items,
                                   std::size_t total) {
  BitReader local = reader;
  std::uint32_t* out = items;
  for (std::uint64_t next = 0; next < total;) {
    out = divisor.has_thirds ? take_short_gaps<true>(local, divisor.order, next, total, out)
                             : take_short_gaps<false>(local, divisor.order, next, total, out);
    if (next == total) break;
    if (local.take(1) == 0) {
      next += divisor.value();
      continue;
    }
    next += divisor.take_tail(local);
    if (next >= total) fail_bad_chunk();
    *out++ = static_cast<std::uint32_t>(next++);
  }
  reader = local;
  return {items, out};
}

}  // namespace sparsesync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsesync::kernels {

HWY_EXPORT(put_gaps);
HWY_EXPORT(take_gaps);

void put_gaps(BitWriter& writer, Divisor divisor, std::span<const std::uint32_t> items,
              std::size_t total) {
  HWY_DYNAMIC_DISPATCH(put_gaps)(writer, divisor, items, total);
}

std::span<std::uint32_t> take_gaps(BitReader& reader, Divisor divisor, std::uint32_t* items,
                                   std::size_t total) {
  return HWY_DYNAMIC_DISPATCH(take_gaps)(reader, divisor, items, total);
}

}  // namespace sparsesync::kernels
#endif
