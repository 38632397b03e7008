#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "analyze/precisions.h"
#include "analyze/training_steps.h"
#include "model/roles.h"

// What was counted in a run. It grows with the tensors and with the steps, never with both at once.
namespace sparsesync {

struct Tally {
  std::uint64_t changed = 0;
  std::uint64_t bytes = 0;  // Coded.

  Tally& operator+=(const Tally& other) {
    changed += other.changed;
    bytes += other.bytes;
    return *this;
  }
};

using PrecisionTallies = std::array<Tally, kPrecisions.size()>;

struct StepMeasurements {
  StepLabel label;
  std::uint64_t changed = 0;
  std::uint64_t changed_earlier = 0;  // Of those, the cells that an earlier step changed too.
  std::uint64_t value_bytes = 0;      // Of the changed cells, as they are.
  std::uint64_t delta_bytes = 0;
  std::uint64_t unchanged_tensors = 0;
  std::array<std::uint64_t, kLayerKindNames.size()> changed_by_kind{};
  PrecisionTallies precisions;
};

// Over all steps.
struct TensorMeasurements {
  TensorRole role;
  Tally tally;
  std::uint64_t steps_changed = 0;
  std::vector<std::uint64_t> changed_by_expert;
};

struct Measurements {
  Schema schema;  // In the dtypes that are sent.
  bool is_cast = false;
  // The cells that were compared in kPrecisions. Zero unless most of the weights are FP32.
  std::uint64_t f32_cells = 0;
  std::vector<StepMeasurements> steps;
  std::vector<TensorMeasurements> tensors;
  Seconds encoding{0};  // Of one core, over all steps, and with the digests.
  Seconds decoding{0};
  std::vector<std::string> notes;
};

}  // namespace sparsesync
