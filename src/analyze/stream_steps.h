#pragma once

#include <memory>

#include "analyze/training_steps.h"
#include "base/file.h"
#include "sparsesync/store.h"

namespace sparsesync {

struct StreamStepsOptions {
  std::optional<fs::path> base;
  fs::path temporary_folder;  // For a copy of the weights.
  std::optional<std::uint64_t> last;
};

// The retained versions that have the newest one's tensors. Each is verified before its visit.
std::unique_ptr<TrainingSteps> open_stream_steps(std::shared_ptr<Store> store,
                                                 StreamStepsOptions options,
                                                 const Deadline& deadline);

}  // namespace sparsesync
