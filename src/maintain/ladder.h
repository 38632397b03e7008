#pragma once

#include <compare>
#include <cstdint>
#include <set>

namespace sparsesync {

// Which spans a stream should have. Readers do not depend on it: they use whatever is listed.

// They sort in the order of building, in which a span comes after its halves.
struct SpanEnds {
  std::uint64_t from = 0;
  std::uint64_t to = 0;

  friend bool operator==(const SpanEnds&, const SpanEnds&) = default;
  friend auto operator<=>(const SpanEnds& a, const SpanEnds& b) {
    return a.to != b.to ? a.to <=> b.to : b.from <=> a.from;
  }
};

// Those of 4, 8, 16 and more versions that start at a multiple of their length, but only the newest
// of each length, so that their number stays bounded. And a recent one from version 0.
std::set<SpanEnds> ladder_up_to(std::uint64_t newest);

}  // namespace sparsesync
