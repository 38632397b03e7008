#include "subscribe/engine.h"

#include <array>
#include <cstring>
#include <set>

#include "backend/backend.h"
#include "tensor/arrays.h"

namespace sparsesync {
namespace {

constexpr std::string_view kChecking = "checking the trace";

// The sums that the tensor's shards should have, from the version's cuts or else from its cells.
std::vector<Sum> wanted_sums(std::span<const Part> shards, const EngineLoad& load,
                             TensorReader& tensors, CallContext& context) {
  const std::size_t tensor = shards[0].tensor;
  std::vector<Sum> sums;
  for (const Part& shard : shards) {
    const std::optional<Sum> sum = load.sums ? load.sums->sum_of(tensor, shard.box) : std::nullopt;
    if (sum) sums.push_back(*sum);
  }
  if (sums.size() == shards.size()) return sums;

  const Schema& schema = tensors.schema();
  const TensorSpec& spec = schema[tensor];
  Buffer cells(tensor_bytes(spec.dtype, spec.shape));
  tensors.read(tensor, cells.data());
  const Arrays whole({{spec.name, {cells.data(), spec.dtype, schema.cells(tensor)}, spec.shape}});
  std::vector<Part> boxes;
  for (const Part& shard : shards) boxes.push_back({tensor, shard.box});
  return read_parts({whole, schema, kChecking}, boxes, context);
}

// Shard by shard, so that replicas and tied names are each looked at.
std::vector<std::string> find_unlike(const TensorMap& live, const EngineLoad& load,
                                     TensorReader& tensors, const TensorDigests& digests,
                                     CallContext& context) {
  std::vector<std::size_t> unlike;
  for (const std::size_t tensor : live.held()) {
    std::vector<Part> shards;
    for (const std::size_t shard : live.shards(tensor))
      shards.push_back({tensor, live.source().shards()[shard].box, shard});
    const std::vector<Sum> found =
        read_parts({live.source(), live.schema(), kChecking}, shards, context);
    const bool is_whole = shards.size() == 1 && !live.is_split(tensor);
    if (is_whole ? tensor_digest(found[0]) != digests[tensor]
                 : found != wanted_sums(shards, load, tensors, context)) {
      unlike.push_back(tensor);
    }
  }
  return live.schema().names(unlike);
}

}  // namespace

std::optional<std::vector<std::string>> Engine::reloaded(const Schema& schema) {
  refresh_for(weights_, schema);
  return has_traced(schema) ? loader_.reloaded() : std::nullopt;
}

std::vector<std::size_t> Engine::read_by_reload(const Schema& schema) {
  std::vector<std::size_t> tensors;
  for (const std::string& name : loader_.read_by_reload())
    tensors.push_back(schema.find(name).value());
  std::ranges::sort(tensors);
  return tensors;
}

void Engine::load(const EngineLoad& load, const std::shared_ptr<TensorReader>& tensors,
                  Position& position, int threads) {
  if (!load.traced) return loader_.reload(tensors, load.changed);
  loader_.trace(tensors, *load.traced, load.is_subset);
  traced_ = position.schema;
  weights_.refresh();
  CallContext context(threads, Deadline());
  const TensorMap live(weights_, *position.schema, Coverage::kPart);
  const std::vector<std::string> unlike =
      find_unlike(live, load, *tensors, position.digests, context);
  position.partial_digests =
      add_up_partially(position.digests, sum_tensors(live, live.split_tensors(), context));
  loader_.confirm_all_but(unlike);
  weights_.note_no_update();
}

}  // namespace sparsesync
