#include "codec/subset.h"

#include <cstdlib>

#include "kernels/gaps.h"

namespace sparsesync {
namespace {

// A rarity sets the divisor, and below zero it says that the unmarked items are listed.
constexpr int kMostRarity = kernels::Divisor::kLast;
constexpr std::uint64_t kEmptyCode = 1;

kernels::Divisor divisor_of(int rarity) {
  return kernels::Divisor(static_cast<unsigned>(std::abs(rarity)));
}

// In 48ths of a bit. A third takes 79 of them, on average.
std::size_t estimate_subset(int rarity, std::size_t marked, std::size_t total) {
  const kernels::Divisor divisor = divisor_of(rarity);
  const std::size_t listed = rarity < 0 ? total - marked : marked;
  return listed * (48 * divisor.order + (divisor.has_thirds ? 79 : 0) + 24) +
         (48 * total - 24 * listed) / divisor.value();
}

// Zero for the expected rarity, and after kEmptyCode those below and above it by turns.
std::uint64_t rarity_code(int rarity, int expected) {
  const int distance = rarity - expected;
  return static_cast<std::uint64_t>(distance > 0 ? 2 * distance + 1 : -2 * distance);
}

// Lists the others of `total` items. `out` may be where the items are.
std::span<std::uint32_t> complement(std::span<const std::uint32_t> items, std::size_t total,
                                    std::uint32_t* out) {
  thread_local Buffer scratch;
  scratch.assign(total, 1);
  std::uint8_t* is_other = scratch.data();
  for (const std::uint32_t item : items) is_other[item] = 0;
  std::size_t count = 0;
  for (std::uint32_t item = 0; item < total; ++item) {
    out[count] = item;
    count += is_other[item];
  }
  return {out, count};
}

// The one that makes itself and its subset cheapest.
int choose_rarity(std::size_t marked, std::size_t total, int expected) {
  const std::size_t listed = std::max<std::size_t>(std::min(marked, total - marked), 1);
  const int near = 2 * static_cast<int>(width_of(total / listed / 2)) - 1;
  int best = 0;
  std::size_t least = SIZE_MAX;
  const auto consider = [&](int rarity) {
    const std::size_t code_bits = std::max(2 * width_of(rarity_code(rarity, expected)), 1U);
    const std::size_t cost = estimate_subset(rarity, marked, total) + 48 * code_bits;
    if (cost >= least) return;
    least = cost;
    best = rarity;
  };
  consider(std::clamp(expected, -kMostRarity, kMostRarity));
  for (int size = std::max(near - 1, 0); size <= std::min(near + 1, kMostRarity); ++size) {
    consider(2 * marked > total ? -size : size);
  }
  return best;
}

}  // namespace

void SubsetCoder::put(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total,
                      int span) {
  if (marked.empty()) {
    writer.put_elias(kEmptyCode);
    expected_ += 2 * span;
    return;
  }
  const int rarity = choose_rarity(marked.size(), total, expected_ + span);
  writer.put_elias(rarity_code(rarity, expected_ + span));
  expected_ = rarity + span;
  thread_local std::vector<std::uint32_t> others;
  kernels::put_gaps(writer, divisor_of(rarity),
                    rarity < 0 ? complement(marked, total, room_for(others, total)) : marked,
                    total);
}

std::span<std::uint32_t> SubsetCoder::take(BitReader& reader, std::uint32_t* marked,
                                           std::size_t total, int span) {
  const std::uint64_t code = reader.take_elias();
  if (code == kEmptyCode) {
    expected_ += 2 * span;
    return {};
  }
  if (code > UINT16_MAX) fail_bad_chunk();
  const int rarity = expected_ + span + static_cast<int>(code / 2) * (code % 2 == 0 ? -1 : 1);
  if (std::abs(rarity) > kMostRarity) fail_bad_chunk();
  expected_ = rarity + span;
  const std::span<std::uint32_t> listed =
      kernels::take_gaps(reader, divisor_of(rarity), marked, total);
  return rarity < 0 ? complement(listed, total, marked) : listed;
}

}  // namespace sparsesync
