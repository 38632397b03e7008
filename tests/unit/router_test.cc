#include "stream/router.h"

#include <gtest/gtest.h>

#include <bit>

#include "maintain/ladder.h"

namespace sparsesync {
namespace {

// Each span costs less than its halves.
Router ladder_router(std::uint64_t newest) {
  std::vector<Edge> spans;
  for (const SpanEnds ends : ladder_up_to(newest)) {
    spans.push_back({ends.from, ends.to,
                     100 * static_cast<std::uint64_t>(std::bit_width(ends.to - ends.from))});
  }
  return {spans, 100, 1};
}

std::vector<std::uint64_t> ends_of(const std::optional<Path>& path) {
  std::vector<std::uint64_t> ends;
  for (const Edge& edge : path.value()) ends.push_back(edge.to);
  return ends;
}

using Versions = std::vector<std::uint64_t>;

TEST(Routing, ClimbsTheLadderAndComesDownAgain) {
  EXPECT_EQ(ends_of(ladder_router(50).find({3, 49})), (Versions{4, 8, 16, 32, 48, 49}));
  EXPECT_EQ(ends_of(ladder_router(101).find({0, 101})), (Versions{96, 100, 101}));
  EXPECT_EQ(ends_of(ladder_router(50).find({0, 6, 16})), (Versions{4, 5, 6, 7, 8, 16}));
}

TEST(Routing, GoesAroundWhatIsRuledOut) {
  Router router = ladder_router(16);
  router.rule_out({0, 16});
  router.rule_out({5, 6});
  EXPECT_EQ(ends_of(router.find({0, 16})), (Versions{8, 16}));
  EXPECT_EQ(ends_of(router.find({4, 8})), Versions{8});
  EXPECT_FALSE(router.find({5, 8}));
}

TEST(Routing, LeavesASpanThatCostsMoreThanItsDeltas) {
  EXPECT_EQ(Router({{0, 4, 401}}, 100, 1).find({0, 4}).value().size(), 4);
  EXPECT_EQ(Router({{0, 4, 401}}, 100, 101).find({0, 4}).value().size(), 1);
}

TEST(Routing, StaysShortHoweverLongTheHistory) {
  EXPECT_LT(ladder_up_to(1'000'000).size(), 1000);
  EXPECT_LT(ladder_router(1'000'031).find({0, 1'000'031}).value().size(), 8);
  EXPECT_FALSE(ladder_router(1'000'000).find({1, 1'000'000}));
}

}  // namespace
}  // namespace sparsesync
