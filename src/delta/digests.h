#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "delta/part_sums.h"

namespace sparsesync {

struct ModelDigests {
  Schema schema;
  TensorDigests digests;

  [[nodiscard]] Hash128 digest() const { return model_digest(schema, digests); }
};

// How weights that make a schema of their own are cast. A tensor takes the dtype that `preferred`
// has for it, if `casting` allows that, and any other float takes `dtype`.
struct DTypeChoice {
  const Schema* preferred = nullptr;
  Casting casting = Casting::kNone;
  std::optional<DType> dtype;
  // Whether a tensor, which comes among some others, must not take `dtype`.
  std::function<bool(const ShardInfo&, const std::vector<ShardInfo>&)> is_exact;
};

Schema cast_schema(const std::vector<ShardInfo>& shards, const DTypeChoice& choice);

// Both read the source once, and copy it to the sink if there is one.
std::vector<PartSum> sum_weights(Source& source, const ExpectedSchema& expected, Sink* sink,
                                 CallContext& context);
// The source is a whole model, whose tensors may be known only after its last batch.
ModelDigests digest_weights(Source& source, CallContext& context, const DTypeChoice& choice = {},
                            Sink* sink = nullptr);

}  // namespace sparsesync
