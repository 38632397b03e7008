#include "subscribe/engine.h"

#include <array>
#include <cstring>
#include <set>

#include "backend/residence.h"

namespace sparsesync {
namespace {

// Shard by shard, so that replicas and tied names are each looked at.
std::vector<std::string> find_unlike(const TensorMap& live, const TensorMap& copy,
                                     CallContext& context) {
  std::vector<Part> parts;
  for (const std::size_t tensor : live.held()) {
    for (const std::size_t shard : live.shards(tensor))
      parts.push_back({tensor, live.source().shards()[shard].box, shard});
  }
  std::set<std::size_t> unlike;
  map_chunks(
      live.schema(), parts, context, {"checking the trace", window_cells_of(live.source())},
      [&](const Chunk& chunk) -> int {
        thread_local std::array<Buffer, 2> scratch;
        const Bytes found = live.source().read(parts[chunk.part].shard, chunk.box, scratch[0]);
        const Bytes wanted = copy.read(chunk.tensor, chunk.box, scratch[1]);
        return std::memcmp(found.data(), wanted.data(), found.size());
      },
      [&](const Chunk& chunk, int order) {
        if (order != 0) unlike.insert(chunk.tensor);
      });
  return live.schema().names({unlike.begin(), unlike.end()});
}

}  // namespace

std::optional<std::vector<std::string>> Engine::reloaded(const Schema& schema) {
  refresh_for(weights_, schema);
  return has_traced(schema) ? loader_.reloaded() : std::nullopt;
}

void Engine::load(const EngineLoad& load, Position& position, int threads) {
  const std::shared_ptr<const LocalCopy> copy = mirror_.open(position.schema);
  if (!load.traced) return loader_.reload(copy);
  loader_.trace(copy, *load.traced, load.is_subset);
  traced_ = position.schema;
  weights_.refresh();
  CallContext context(threads, Deadline());
  const TensorMap live(weights_, *position.schema, Coverage::kPart);
  const std::vector<std::string> unlike = find_unlike(live, copy->map, context);
  std::vector<std::size_t> split = live.held();
  std::erase_if(split, [&](std::size_t tensor) { return !live.is_split(tensor); });
  position.partial_digests = add_up_partially(position.digests, sum_tensors(live, split, context));
  loader_.confirm_all_but(unlike);
  weights_.note_no_update();
}

}  // namespace sparsesync
