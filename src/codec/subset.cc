#include "codec/subset.h"

namespace sparsesync {
namespace {

// The best order for geometric gaps is floor(log2(0.96 / rate)), where the rate -ln(1 - p) is
// close to listed / (total - listed / 2).
unsigned rice_order(std::size_t listed, std::size_t total) {
  const std::size_t scale = 12 * (2 * total - listed) / (25 * std::max<std::size_t>(listed, 1));
  return width_of(scale | 1) - 1;
}

}  // namespace

// Both functions work on a copy of the bit stream, which stays in registers where a reference would
// be reloaded after every store.
void put_subset(BitWriter& writer, std::span<const std::uint32_t> marked, std::size_t total) {
  writer.put(marked.empty() ? 0 : 1, 1);
  if (marked.empty()) return;
  BitWriter local = writer;
  local.put(marked.size() - 1, width_of(total - 1));
  const unsigned order = rice_order(std::min(marked.size(), total - marked.size()), total);
  std::uint32_t next = 0;
  if (2 * marked.size() <= total) {
    for (const std::uint32_t item : marked) {
      local.put_rice(item - next, order);
      next = item + 1;
    }
  } else {
    std::uint32_t gap = 0;
    for (std::size_t i = 0; i <= marked.size(); ++i, ++gap, ++next) {
      const std::size_t item = i < marked.size() ? marked[i] : total;
      for (; next < item; ++next, gap = 0) local.put_rice(gap, order);
    }
  }
  writer = local;
}

std::span<std::uint32_t> take_subset(BitReader& reader, std::uint32_t* marked, std::size_t total) {
  if (reader.take(1) == 0) return {};
  if (total == 0) fail_bad_chunk();
  BitReader local = reader;
  const std::size_t count = local.take(width_of(total - 1)) + 1;
  if (count > total) fail_bad_chunk();
  const unsigned order = rice_order(std::min(count, total - count), total);
  std::uint64_t next = 0;
  if (2 * count <= total) {
    for (std::size_t i = 0; i < count; ++i) {
      next += local.take_rice(order);
      marked[i] = static_cast<std::uint32_t>(next++);
    }
    if (next > total) fail_bad_chunk();
  } else {
    std::size_t filled = 0;
    for (std::size_t skipped = 0; skipped < total - count; ++skipped, ++next) {
      const std::uint64_t end = filled + local.take_rice(order);
      if (end > count) fail_bad_chunk();
      while (filled < end) marked[filled++] = static_cast<std::uint32_t>(next++);
    }
    while (filled < count) marked[filled++] = static_cast<std::uint32_t>(next++);
  }
  reader = local;
  return {marked, count};
}

}  // namespace sparsesync
