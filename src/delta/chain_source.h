#pragma once

#include "delta/digested_weights.h"

namespace sparsesync {

// The result of a chain. It decodes as it is read, and checks no digest.
class ChainSource final : public Source {
 public:
  // `live` is needed if a tensor starts from the live weights, and must outlive this.
  explicit ChainSource(Chain chain, const TensorMap* live = nullptr);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;

  // Throws CorruptError, naming the tensors, unless these are the digests that the chain promises.
  void require_digests(const TensorDigests& digests) const;

 private:
  Chain chain_;
  const TensorMap* live_;
  std::vector<ShardInfo> shards_;
};

// A ChainSource, with the digests that the chain promises.
DigestedWeights result_of(Chain chain, const TensorMap* live = nullptr);

void require_digests(const Schema& schema, const TensorDigests& wanted, const TensorDigests& found);
[[noreturn]] void fail_wrong_result(const Schema& schema, const std::vector<std::size_t>& tensors);

}  // namespace sparsesync
