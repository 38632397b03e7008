#pragma once

#include "backend/snapshot.h"
#include "model/model_facts.h"
#include "ranks/collective.h"

namespace sparsesync {

// This rank's share of weights that can be read only once, copied so that it can be read again.
// A whole tensor is taken to come on every rank, and is shared out. Any other shard is kept.
class KeptShare final : public Source, public ModelFacts {
 public:
  // Reads the weights to their end even if it fails, since they may come from collectives in which
  // other ranks wait. They must outlive this. The copy goes into files in `folder`, if there is
  // one.
  KeptShare(Source& weights, std::optional<fs::path> folder, GroupCall& call);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return copy_.slots()->read(slots_[shard], box, scratch);
  }

  [[nodiscard]] bool is_model() const override { return facts_ != nullptr; }
  [[nodiscard]] bool has_trait(const std::string& name, Trait trait) const override {
    return facts_->has_trait(name, trait);
  }
  [[nodiscard]] std::vector<std::string> shard_names(const std::string& name) const override {
    return facts_->shard_names(name);
  }
  [[nodiscard]] SideFiles config_files() const override { return facts_->config_files(); }

 private:
  void keep_batch(const Source& weights, GroupCall& call);

  const ModelFacts* facts_;
  Snapshot copy_;
  // One for each that came. Those of other ranks are empty, so that a gap cannot go unnoticed.
  std::vector<ShardInfo> shards_;
  std::vector<std::size_t> slots_;
};

}  // namespace sparsesync
