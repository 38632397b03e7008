#pragma once

#include "backend/cuda/kernels/bits.h"
#include "codec/rarity.h"

// The subsets of codec/subset.h, an item at a time.
namespace sparsesync::cuda {

// for_each_marked(visit) gives the `marked` items in ascending order.
template <typename ForEach>
void put_subset(WordWriter& writer, RarityCoder& rarities, std::uint32_t marked,
                std::uint32_t total, int span, ForEach for_each_marked) {
  Rarity rarity;
  if (!rarities.put(writer, marked, total, span, rarity)) return;
  const kernels::Divisor divisor = rarity.divisor();
  std::uint32_t next = 0;
  const auto list = [&](std::uint32_t item) {
    const kernels::GapCode code = divisor.code_of(item - next);
    writer.put_unary_and(code.zeros, code.tail, code.tail_bits);
    next = item + 1;
  };
  if (rarity.lists_others()) {
    std::uint32_t other = 0;
    for_each_marked([&](std::uint32_t item) {
      SPARSESYNC_NO_UNROLL
      for (; other < item; ++other) list(other);
      ++other;
    });
    SPARSESYNC_NO_UNROLL
    for (; other < total; ++other) list(other);
  } else {
    for_each_marked(list);
  }
  writer.put_zeros(divisor.closing_zeros(total - next));
}

// Adds `base` to each marked item, and puts them into `out` from `count` on. Returns the new count.
// Whatever the bits, each item is below `total`. More items than `out` holds reject the payload.
inline std::uint32_t take_subset(WordReader& reader, RarityCoder& rarities, std::uint32_t total,
                                 int span, std::uint32_t base, const Array<std::uint32_t> out,
                                 std::uint32_t count) {
  Rarity rarity;
  if (!rarities.take(reader, span, rarity)) return count;
  const kernels::Divisor divisor = rarity.divisor();
  const auto mark = [&](std::uint32_t first, std::uint32_t end) {
    if (end - first > out.size - count) return reader.reject();
    for (std::uint32_t item = first; item < end; ++item) at(out, count++) = base + item;
  };
  std::uint32_t unlisted = 0;
  for (std::uint32_t next = 0; next < total && !reader.is_rejected();) {
    const std::uint32_t zeros =
        std::min<std::uint32_t>(std::countr_zero(reader.peek()), kBitsAtOnce);
    if (next + zeros * divisor.value() >= total) {
      reader.skip(divisor.closing_zeros(total - next));
      break;
    }
    next += zeros * divisor.value();
    reader.skip(zeros);
    if (zeros == kBitsAtOnce) continue;
    reader.skip(1);
    next += static_cast<std::uint32_t>(divisor.take_tail(reader));
    if (next >= total) {
      reader.reject();
      break;
    }
    rarity.lists_others() ? mark(unlisted, next) : mark(next, next + 1);
    unlisted = ++next;
  }
  if (rarity.lists_others()) mark(unlisted, total);
  return count;
}

}  // namespace sparsesync::cuda
