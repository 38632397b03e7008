#pragma once

#include <optional>
#include <vector>

#include "delta/digest.h"
#include "delta/intake.h"

// Finds the schema and the digests of some weights, in one pass that can also copy them.
namespace sparsesync {

// Receives a copy of the weights.
class Sink {
 public:
  virtual ~Sink() = default;
  // Returns the block's slot. It may be asked about a tensor again.
  virtual std::size_t admit(const TensorSpec& tensor, const Box& block) = 0;
  // Several threads may write disjoint boxes at once.
  virtual void overwrite(std::size_t slot, const Box& box, Bytes cells) = 0;
};

struct SurveyOptions {
  // Without a schema, the weights make their own. A tensor then takes the dtype that `preferred`
  // has for it, if the casting allows that, and any other float takes `dtype`.
  Expectation expected;
  const Schema* preferred = nullptr;
  std::optional<DType> dtype;
  Sink* copy_to = nullptr;
};

struct Survey {
  Schema schema;
  TensorDigests digests;

  [[nodiscard]] Hash128 digest() const { return model_digest(schema, digests); }
};

// The schema that shards make of their own.
Schema cast_schema(std::vector<ShardInfo> shards, const SurveyOptions& options);

// Collective. Several ranks need an expected schema.
Survey survey(Source& source, Work& work, const SurveyOptions& options = {});

}  // namespace sparsesync
