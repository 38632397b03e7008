#pragma once

#include <memory>

#include "delta/digests.h"

namespace sparsesync {

// One rank's share of a set of weights, in the schema's dtypes, with the digests of all of it.
class DigestedWeights {
 public:
  DigestedWeights(std::shared_ptr<Source> source, ModelDigests model,
                  Coverage coverage = Coverage::kWhole)
      : source_(std::move(source)),
        model_(std::move(model)),
        map_(*source_, model_.schema, coverage) {}
  // The snapshot holds the weights.
  DigestedWeights(const std::shared_ptr<Snapshot>& snapshot, ModelDigests model,
                  Coverage coverage = Coverage::kWhole)
      : DigestedWeights(std::shared_ptr<Source>(snapshot, &snapshot->arrays()), std::move(model),
                        coverage) {}
  DigestedWeights(const DigestedWeights&) = delete;
  DigestedWeights& operator=(const DigestedWeights&) = delete;

  [[nodiscard]] Source& source() const { return *source_; }
  [[nodiscard]] const TensorMap& map() const { return map_; }
  [[nodiscard]] const Schema& schema() const { return model_.schema; }
  [[nodiscard]] const TensorDigests& digests() const { return model_.digests; }
  [[nodiscard]] Hash128 digest() const { return model_.digest(); }
  void set_digests(TensorDigests digests) { model_.digests = std::move(digests); }

 private:
  std::shared_ptr<Source> source_;
  ModelDigests model_;
  TensorMap map_;
};

}  // namespace sparsesync
