#pragma once

#include <memory>
#include <vector>

#include "analyze/training_steps.h"
#include "base/file.h"

namespace sparsesync {

// `paths` are checkpoints, oldest first, or one folder that they were saved into. Every header is
// checked here, so that a mistake shows before the long part. Given `last`, only so many steps
// count.
std::unique_ptr<TrainingSteps> open_checkpoint_steps(std::vector<fs::path> paths,
                                                     std::optional<std::uint64_t> last);

}  // namespace sparsesync
