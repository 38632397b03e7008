#include "sync/engine_stage.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "delta/part_sums.h"

namespace sparsesync {
namespace {

std::vector<PartSum> sum_held(const Layout& live, Work& work) {
  return sum_parts(live, held_parts(live, live.held()), work);
}

// Both lists ascend by tensor. The belief may have tensors that are no longer patched.
bool is_borne_out(const Holding& believed, const std::vector<PartSum>& live) {
  return std::ranges::all_of(live, [&](const PartSum& part) {
    if (part.box == whole_box(believed.schema->cells(part.tensor)))
      return tensor_digest(part.sum) == believed.digests[part.tensor];
    auto then = std::partition_point(believed.parts.begin(), believed.parts.end(),
                                     [&](const PartSum& one) { return one.tensor < part.tensor; });
    for (; then != believed.parts.end() && then->tensor == part.tensor; ++then) {
      if (then->box == part.box) return then->sum == part.sum;
    }
    return false;
  });
}

// Shard by shard, so that replicas and tied names are each looked at.
std::vector<std::string> find_unlike(const Layout& live, const Layout& copy, Work& work) {
  std::vector<Part> parts;
  for (const std::size_t tensor : live.held()) {
    for (const std::size_t shard : live.shards(tensor))
      parts.push_back({tensor, live.source().shards()[shard].box, shard});
  }
  std::set<std::size_t> unlike;
  map_chunks(
      live.schema(), parts, work, {"checking the trace", window_cells_of(live.source())},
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

bool is_all_whole(const Layout& live) {
  const std::vector<std::size_t> held = live.held();
  return !held.empty() && std::none_of(held.begin(), held.end(),
                                       [&](std::size_t tensor) { return live.is_split(tensor); });
}

std::vector<std::string> differing(std::vector<std::string> names, const Holding& result,
                                   const std::optional<Holding>& believed) {
  std::erase_if(names, [&](const std::string& name) {
    const std::size_t tensor = result.schema->find(name).value();
    return believed && believed->digests[tensor] == result.digests[tensor];
  });
  return names;
}

Work alone(const Work& work) {
  return {static_cast<int>(work.pool.size()), work.deadline};
}

}  // namespace

std::optional<std::vector<std::string>> EngineStager::reloaded(const Schema& schema) {
  weights_.refresh();
  return traced_ && *traced_ == schema ? loader_.reloaded() : std::nullopt;
}

void EngineStager::check_holding(const StageOptions& options, const Work& shared) {
  if (!options.believed) return;
  const Holding& believed = *options.believed;
  if (!reloaded(*believed.schema)) return options.on_disproved();
  Work work = alone(shared);
  const Layout live(weights_, *believed.schema, nullptr, Share::kPart);
  if (!is_borne_out(believed, sum_held(live, work))) options.on_disproved();
}

StagedVersion EngineStager::stage(Courier& courier, const ManifestPtr& target, StageOptions options,
                                  const Work& shared) {
  Work work = alone(shared);
  const std::shared_ptr<const Schema> schema = courier.reader().schema(*target, work.deadline);
  const std::optional<std::vector<std::string>> needy = reloaded(*schema);
  options.share = Share::kPart;
  const auto wanted = [&] {
    return Holding{target, schema,
                   courier.reader().table(*target, target->payload, work.deadline)->digests};
  };
  if (!needy) return stage_trace(wanted(), options, static_cast<int>(work.pool.size()));

  StagedVersion version{.staged = make_staged(weights_, schema, options)};
  const Layout& live = version.staged->layout();
  if (needy->empty() && is_all_whole(live)) {
    mirror_.discard_if_private();
    const std::vector<std::string> held = schema->names(live.held());
    options.only = &held;
    return stage_version(courier, target, weights_, options, work);
  }
  const auto check_belief = [&](const std::vector<PartSum>& sums) {
    if (!options.believed || is_borne_out(*options.believed, sums)) return;
    options.believed.reset();
    options.on_disproved();
  };
  if (options.believed && options.believed->manifest->checksum == target->checksum) {
    check_belief(sum_held(live, work));
    if (options.believed) return {*options.believed, std::move(version.staged)};
  }

  version.result = wanted();
  version.staged->require_ties_hold(version.result.digests);
  options.with_copy(target, [&](std::shared_ptr<const Source> copy) {
    Staged::Sums sums = version.staged->take_from(std::make_shared<Base>(std::move(copy), schema),
                                                  options.believed.has_value(), work);
    check_belief(sums.live);
    version.result.parts = std::move(sums.result);
  });
  version.reads_copy = true;
  version.changed_tensors = differing(*needy, version.result, options.believed);
  if (!version.changed_tensors.empty()) {
    version.load = [this](Holding& result) { loader_.reload(open_copy(result.schema)); };
  }
  for (std::string& name : schema->names(version.staged->changed_tensors()))
    version.changed_tensors.push_back(std::move(name));
  std::sort(version.changed_tensors.begin(), version.changed_tensors.end());
  return version;
}

// The loader may do anything to the engine, so it is watched in the commit, when nothing is served.
StagedVersion EngineStager::stage_trace(Holding result, const StageOptions& options, int threads) {
  const Schema& schema = *result.schema;
  if (traced_ && *traced_ == schema && options.believed) options.on_disproved();
  const std::vector<std::string> names =
      schema.names(followed_tensors(schema, options.only, weights_));
  options.with_copy(result.manifest, [](const std::shared_ptr<const Source>&) {});
  const Schema nothing;
  auto staged = std::make_unique<Staged>(weights_, result.schema, &nothing, Sides(), std::nullopt);
  const auto load = [this, names, threads, is_subset = options.only != nullptr](Holding& held) {
    const std::shared_ptr<const Base> copy = open_copy(held.schema);
    loader_.trace(copy, names, is_subset);
    traced_ = held.schema;
    weights_.refresh();
    Work work(threads, Deadline());
    const Layout live(weights_, *held.schema, nullptr, Share::kPart);
    const std::vector<std::string> unlike = find_unlike(live, copy->layout, work);
    std::vector<std::size_t> split = live.held();
    std::erase_if(split, [&](std::size_t tensor) { return !live.is_split(tensor); });
    held.parts = sum_parts(live, held_parts(live, split), work);
    loader_.confirm_all_but(unlike);
    weights_.note_no_update();
  };
  return {.result = std::move(result),
          .staged = std::move(staged),
          .changed_tensors = names,
          .load = load};
}

std::shared_ptr<const Base> EngineStager::open_copy(std::shared_ptr<const Schema> schema) const {
  return std::make_shared<const Base>(mirror_.open(), std::move(schema));
}

}  // namespace sparsesync
