#pragma once

#include <optional>

#include "backend/cuda/device.h"
#include "backend/quantizing.h"
#include "sparsesync/weights.h"

namespace sparsesync {

class ChangeLog;

// A shard that is computed from the BF16 rounding of its view as it is read.
struct QuantizedCells {
  Quantizing how;
  // If it is the codes, these are the blocks that it touches, and their peaks on the device. Null
  // if it is the scales, whose view is of the peaks.
  Box blocks;
  const void* peaks = nullptr;
};

// Where a shard lies on a device that can compute on it.
struct Residence {
  cuda::Device* device = nullptr;
  // It has the shard's extent. If its dtype is not the shard's, the cells are cast as they are
  // read.
  const TensorView* view = nullptr;
  // The stream whose queued work comes first. Absent for the library's own memory.
  std::optional<cuda::Stream> stream;
  const ChangeLog* rewound = nullptr;  // Changes that are taken back as the cells are read.
  const QuantizedCells* quantized = nullptr;
};

// A Source that is also one of these tells the back ends about its memory.
class Resident {
 public:
  virtual ~Resident() = default;

  // Absent if the shard can be reached only through Source::read.
  [[nodiscard]] virtual std::optional<Residence> residence(std::size_t shard) const = 0;
  // How far apart threads may read without making the source copy anything twice.
  [[nodiscard]] virtual std::uint64_t window_cells() const = 0;
};

inline std::optional<Residence> residence_of(const Source& source, std::size_t shard) {
  const auto* resident = dynamic_cast<const Resident*>(&source);
  return resident != nullptr ? resident->residence(shard) : std::nullopt;
}

// Null for the host.
inline cuda::Device* device_of(const Source& source, std::size_t shard) {
  return residence_of(source, shard).value_or(Residence{}).device;
}

inline std::uint64_t window_cells_of(const Source& source) {
  const auto* resident = dynamic_cast<const Resident*>(&source);
  return resident != nullptr ? resident->window_cells() : UINT64_MAX;
}

}  // namespace sparsesync
