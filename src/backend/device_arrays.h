#pragma once

#include <memory>
#include <vector>

#include "backend/residence.h"
#include "tensor/moved_cells.h"

namespace sparsesync {

// Where one shard's memory is. With neither member set, that is the host.
struct Placement {
  cuda::Device* device = nullptr;      // Kernels reach it.
  std::optional<cuda::Stream> stream;  // As in Residence.
  int moved_from =
      MovedCells::kNotMoved;  // Or else a DeviceCopier does, on the device of this number.
};

// Strided views, of which any may be on a device.
class DeviceArrays : public Target, public Resident, public Overwritable {
 public:
  DeviceArrays() = default;
  // A copier is needed if a shard is moved, and must outlive this.
  DeviceArrays(std::vector<Shard> shards, std::vector<Placement> placements, DeviceCopier* copier);
  DeviceArrays(const DeviceArrays&) = delete;
  DeviceArrays& operator=(const DeviceArrays&) = delete;

  // Whether a view is one that kernels can take.
  [[nodiscard]] static bool suits_kernels(const TensorView& view);

  // These are for row-major memory of the library's own. `device` is null for the host.
  void add(ShardInfo info, void* data, cuda::Device* device);
  void relocate(std::size_t shard, void* data, cuda::Device* device);
  [[nodiscard]] const TensorView& view(std::size_t shard) const { return arrays_.view(shard); }

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return arrays_.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override;
  [[nodiscard]] bool allows_concurrent_writes() const override { return !moved_; }
  [[nodiscard]] bool can_overwrite(std::size_t shard) const override {
    return placements_[shard].device == nullptr &&
           placements_[shard].moved_from == MovedCells::kNotMoved;
  }
  // It also takes the library's own memory on a device.
  void overwrite(std::size_t shard, const Box& box, Bytes cells) override;

  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override;
  [[nodiscard]] std::uint64_t window_cells() const override;

  [[nodiscard]] bool has_moved_shards() const { return moved_ != nullptr; }
  // For when something else may have written to the devices.
  void forget_what_was_read();
  // From now on, kernels only copy and write for the host back end.
  void hide_residence() { is_hidden_ = true; }

 private:
  [[nodiscard]] Residence locate(std::size_t shard) const;
  std::uint64_t write_on(cuda::Device& device, std::span<const BlockPatch* const> patches,
                         Direction direction) const;

  Arrays arrays_;
  std::vector<Placement> placements_;
  std::unique_ptr<MovedCells> moved_;
  bool is_hidden_ = false;
};

}  // namespace sparsesync
