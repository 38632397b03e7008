#include "codec/subset.h"

#include "base/thread_scratch.h"
#include "kernels/gaps.h"

namespace sparsesync {
namespace {

// Lists the others of `total` items. `out` may be where the items are.
std::span<std::uint32_t> complement(std::span<const std::uint32_t> items, std::size_t total,
                                    std::uint32_t* out) {
  thread_local auto& scratch = make_thread_scratch<Buffer>();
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

}  // namespace

void SubsetCoder::put(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total,
                      int span) {
  Rarity rarity;
  if (!rarities_.put(writer, marked.size(), total, span, rarity)) return;
  thread_local auto& others = make_thread_scratch<std::vector<std::uint32_t>>();
  if (rarity.lists_others()) marked = complement(marked, total, room_for(others, total));
  kernels::put_gaps(writer, rarity.divisor(), marked, total);
}

std::span<std::uint32_t> SubsetCoder::take(BitReader& reader, std::uint32_t* marked,
                                           std::size_t total, int span) {
  Rarity rarity;
  if (!rarities_.take(reader, span, rarity)) return {};
  const std::span<std::uint32_t> listed =
      kernels::take_gaps(reader, rarity.divisor(), marked, total);
  return rarity.lists_others() ? complement(listed, total, marked) : listed;
}

}  // namespace sparsesync
