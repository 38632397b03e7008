#include "publish/plan.h"

namespace sparsesync {

PublishPlan plan_publish(const PublishFacts& facts) {
  if (facts.tip && facts.delta_from == facts.tip) return PublishPlan::kDelta;
  if (!facts.weights) return PublishPlan::kAbandon;
  if (facts.kind == VersionKind::kBase) return PublishPlan::kBase;
  if (facts.kind == VersionKind::kAnchor || !facts.tip) return PublishPlan::kAnchor;
  return facts.weights == facts.tip ? PublishPlan::kUnchanged : PublishPlan::kRebase;
}

}  // namespace sparsesync
