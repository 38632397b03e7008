#include "kernels/targets.h"

#include <hwy/targets.h>

namespace sparsesync::kernels {

std::vector<SimdTarget> simd_targets() {
  std::vector<SimdTarget> targets;
  for (const std::int64_t id : hwy::SupportedAndGeneratedTargets()) {
    targets.push_back({hwy::TargetName(id), id});
  }
  return targets;
}

void force_simd_target(std::int64_t id) {
  hwy::SetSupportedTargetsForTest(id);
}

}  // namespace sparsesync::kernels
