#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "backend/backend.h"
#include "backend/shard_views.h"

namespace sparsesync {

// What a matrix is sent as.
struct QuantizedTensor {
  Quantizing how;
  TensorSpec scales;
};

// Absent for a tensor that is to stay as it is.
using QuantizingChoice = std::function<std::optional<QuantizedTensor>(const ShardInfo&)>;

// The peaks that one shard has found in some blocks, of which other shards have cells too.
struct SharedPeaks {
  std::string tensor;
  Shape grid;  // All its blocks.
  Box blocks;
  std::vector<std::uint16_t> peaks;
};

// Gives each the largest peak that any of them has for a block.
void merge_peaks(std::span<SharedPeaks> all);

// Weights of which some matrices appear as FP8 codes and scales. It finds their peaks at once, and
// again for each batch, and computes the rest as it is read. The weights and the context must
// outlive it.
class QuantizedSource final : public Viewing<Source> {
 public:
  // Unless the weights are whole, the caller must merge the shared peaks with the other ranks'.
  QuantizedSource(Source& weights, QuantizingChoice choose, Coverage coverage,
                  CallContext& context);

  [[nodiscard]] std::vector<SharedPeaks> shared_peaks() const;
  // Takes them back, in the same order.
  void set_shared_peaks(std::span<const SharedPeaks> merged);
  // Whether it has quantized anything so far.
  [[nodiscard]] bool is_used() const { return is_used_; }

  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override;
  bool advance() override;
  [[nodiscard]] bool is_one_pass() const override { return weights_.is_one_pass(); }

 private:
  // A shard of the codes or of the scales.
  struct Computed {
    std::size_t slot;  // In peaks_.
    QuantizedCells cells;
    std::optional<TensorView> peaks;  // Of the scales.
  };

  void quantize_batch();
  void allocate_peaks(std::span<const Part> parts, std::span<const QuantizedTensor> tensors);
  void add_views(const Part& part, const TensorSpec& scales);
  void require_whole_blocks(const Schema& schema) const;

  Source& weights_;
  QuantizingChoice choose_;
  Coverage coverage_;
  CallContext& context_;
  bool is_used_ = false;
  std::vector<std::optional<Computed>> computed_;  // For each shard.
  // These have a slot for each shard of the weights that is quantized.
  std::vector<Quantizing> how_;
  std::unique_ptr<DeviceArrays> peaks_;
  std::vector<std::pair<std::size_t, Box>> shared_;  // A slot, and some of its blocks.
  std::vector<std::shared_ptr<const void>> memory_;
};

}  // namespace sparsesync
