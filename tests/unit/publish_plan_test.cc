#include <gtest/gtest.h>

#include "publish/plan.h"

namespace sparsesync::test {
namespace {

TEST(PublishPlanning, ADeltaFromTheTipIsSentAsItIs) {
  EXPECT_EQ(plan_publish({.tip = "a", .delta_from = "a"}), PublishPlan::kDelta);
  EXPECT_EQ(plan_publish({.tip = "a", .delta_from = "a", .weights = "a"}), PublishPlan::kDelta);
}

TEST(PublishPlanning, ADeltaFromOtherWeightsIsNeverSent) {
  EXPECT_EQ(plan_publish({.tip = "a", .delta_from = "b"}), PublishPlan::kAbandon);
  EXPECT_EQ(plan_publish({.delta_from = "b"}), PublishPlan::kAbandon);
  EXPECT_EQ(plan_publish({.tip = "a", .delta_from = "b", .weights = "c"}), PublishPlan::kRebase);
}

TEST(PublishPlanning, WeightsWithoutADeltaTakeTheCheapestWayFromTheTip) {
  EXPECT_EQ(plan_publish({.tip = "a", .weights = "a"}), PublishPlan::kUnchanged);
  EXPECT_EQ(plan_publish({.tip = "a", .weights = "b"}), PublishPlan::kRebase);
  EXPECT_EQ(plan_publish({.weights = "b"}), PublishPlan::kAnchor);
}

TEST(PublishPlanning, AFullVersionOrABaseIsWhatWasAskedFor) {
  EXPECT_EQ(plan_publish({VersionKind::kAnchor, "a", std::nullopt, "a"}), PublishPlan::kAnchor);
  EXPECT_EQ(plan_publish({.kind = VersionKind::kBase, .weights = "a"}), PublishPlan::kBase);
}

}  // namespace
}  // namespace sparsesync::test
