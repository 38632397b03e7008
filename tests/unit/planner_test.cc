#include "stream/planner.h"

#include <gtest/gtest.h>

#include <map>
#include <set>

namespace sparsesync::test {
namespace {

// Tensor 0 changes in every version, and tensor 1 never. An anchor costs ten deltas.
class Planning : public ::testing::Test, public History {
 protected:
  static TensorDigests digests_of(std::uint64_t version) { return {100 + version, 7}; }

  PlannedVersion at(std::uint64_t version) override {
    oldest_asked = std::min(oldest_asked, version);
    return {&(digests[version] = digests_of(version)),
            version == first_delta - 1 ? std::nullopt : std::optional<std::uint64_t>(1000)};
  }
  std::optional<std::uint64_t> anchor_bytes(std::uint64_t version) override {
    has_asked_for_anchors = true;
    return anchors.contains(version) ? std::optional<std::uint64_t>(10'000) : std::nullopt;
  }
  TensorDigests base_digests(const std::vector<std::size_t>& /*tensors*/) override { return base; }

  Plan plan(std::uint64_t target, const TensorDigests& live) {
    return make_plan(schema, target, {0, 1}, &live, *this);
  }

  Schema schema{{{"moving", DType::kU8, {7000}}, {"still", DType::kU8, {7000}}}};
  std::set<std::uint64_t> anchors = {0, 50};
  std::uint64_t first_delta = 1;
  TensorDigests base;
  std::map<std::uint64_t, TensorDigests> digests;
  std::uint64_t oldest_asked = UINT64_MAX;
  bool has_asked_for_anchors = false;
};

TEST_F(Planning, AWorkerInStepTakesOneDeltaEvenToAnAnchoredVersion) {
  const Plan chosen = plan(50, digests_of(49));
  EXPECT_EQ(chosen.first_version, 49);
  EXPECT_TRUE(chosen.live_is_first_version);
  EXPECT_FALSE(has_asked_for_anchors);
}

TEST_F(Planning, ReplayWinsWhileItCostsLessThanTheAnchor) {
  EXPECT_EQ(plan(55, digests_of(41)).anchor, std::nullopt);
  EXPECT_EQ(plan(55, digests_of(41)).first_version, 41);
  const Plan far_behind = plan(55, digests_of(20));
  EXPECT_EQ(far_behind.anchor, 50);
  EXPECT_EQ(far_behind.first_version, 50);
  EXPECT_EQ(far_behind.starts[0].origin, Origin::kAnchor);
  EXPECT_EQ(far_behind.starts[1].origin, Origin::kLive);
  EXPECT_GE(oldest_asked, 39);
}

TEST_F(Planning, TheBaseStandsInForTheFirstAnchorAndForFrozenTensors) {
  base = digests_of(0);
  const Plan early = plan(30, {1, 2});
  EXPECT_EQ(early.anchor, std::nullopt);
  EXPECT_EQ(early.starts[0].origin, Origin::kBase);
  const Plan late = plan(55, {1, 2});
  EXPECT_EQ(late.starts[0].origin, Origin::kAnchor);
  EXPECT_EQ(late.starts[1].origin, Origin::kBase);
  EXPECT_EQ(late.starts[1].first_delta, 5);
}

TEST_F(Planning, AGapInTheDeltasWithNoAnchorAfterItIsUnreachable) {
  first_delta = 53;
  EXPECT_EQ(plan(55, digests_of(51)).unreachable, std::vector<std::size_t>{0});
  EXPECT_TRUE(plan(55, digests_of(52)).unreachable.empty());
}

}  // namespace
}  // namespace sparsesync::test
