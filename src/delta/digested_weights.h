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
        schema_(std::make_shared<const Schema>(std::move(model.schema))),
        digests_(std::move(model.digests)),
        map_(*source_, *schema_, coverage) {}
  // The snapshot holds the weights.
  DigestedWeights(const std::shared_ptr<Snapshot>& snapshot, ModelDigests model,
                  Coverage coverage = Coverage::kWhole)
      : DigestedWeights(std::shared_ptr<Source>(snapshot, &snapshot->arrays()), std::move(model),
                        coverage) {}
  DigestedWeights(const DigestedWeights&) = delete;
  DigestedWeights& operator=(const DigestedWeights&) = delete;

  [[nodiscard]] Source& source() const { return *source_; }
  [[nodiscard]] const TensorMap& map() const { return map_; }
  [[nodiscard]] const Schema& schema() const { return *schema_; }
  [[nodiscard]] const std::shared_ptr<const Schema>& shared_schema() const { return schema_; }
  [[nodiscard]] const TensorDigests& digests() const { return digests_; }
  [[nodiscard]] Hash128 digest() const { return model_digest(*schema_, digests_); }
  void set_digests(TensorDigests digests) { digests_ = std::move(digests); }

 private:
  std::shared_ptr<Source> source_;
  std::shared_ptr<const Schema> schema_;
  TensorDigests digests_;
  TensorMap map_;
};

}  // namespace sparsesync
