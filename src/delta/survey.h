#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"
#include "delta/intake.h"

// Finds the schema and the digests of some weights, in one pass that can also copy them.
namespace sparsesync {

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
