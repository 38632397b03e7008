#pragma once

#include "analyze/measurements.h"
#include "base/file.h"

namespace sparsesync {

struct MeasureOptions {
  std::optional<DType> dtype;  // As for a Publisher.
  fs::path temporary_folder;   // For a bit for each cell.
  int threads = 1;
  CallOptions call;  // Its timeout is for each step, and its progress is that of the whole.
};

// Reads both sides of each step once, a tile at a time.
Measurements measure(TrainingSteps& steps, const MeasureOptions& options);

}  // namespace sparsesync
