#include "maintain/ladder.h"

#include <algorithm>

#include "stream/router.h"

namespace sparsesync {

std::set<SpanEnds> ladder_up_to(std::uint64_t newest) {
  constexpr std::uint64_t kSpansOfEachLength = 64;
  constexpr std::uint64_t kBaseSpanInterval = 32;
  std::set<SpanEnds> spans;
  for (std::uint64_t length = kShortestSpan; length <= newest; length *= 2) {
    const std::uint64_t count = newest / length;
    for (std::uint64_t i = count - std::min(count, kSpansOfEachLength); i < count; ++i) {
      spans.insert({i * length, (i + 1) * length});
    }
  }
  if (newest >= kBaseSpanInterval) spans.insert({0, newest - newest % kBaseSpanInterval});
  return spans;
}

}  // namespace sparsesync
