#include "subscribe/preparation.h"

#include <algorithm>

#include "base/fail.h"
#include "delta/split.h"
#include "mirror/mirror_tiles.h"
#include "ranks/totals.h"
#include "stream/stream_tiles.h"
#include "subscribe/worker_fit.h"

namespace sparsesync {
namespace {

using LivePtr = std::shared_ptr<const LiveWeights>;

// A mirror, which the ranks of a host can share, is better than private copies of more than one
// part in so many of the model.
constexpr std::uint64_t kLargestCopyPart = 4;

// One try at preparing a version.
struct Task : PrepareRequest {
  SubscriberState& state;
  GroupCall& call;
  std::shared_ptr<const Schema> schema;

  [[nodiscard]] StreamReader& reader() const { return state.client->reader(); }
  [[nodiscard]] std::shared_ptr<const Table> table() const {
    return reader().table(*target, target->data, call.deadline);
  }
  // Null without a split. Cuts that stay lost count as none, if a mirror can do without them.
  [[nodiscard]] std::shared_ptr<const CutSums> cut_sums() const {
    std::shared_ptr<const CutSums> sums;
    const std::exception_ptr damage =
        catch_damage([&] { sums = reader().cut_sums(*target, call.deadline); });
    if (damage && !(is_retry && state.mirror)) std::rethrow_exception(damage);
    return sums;
  }
  [[nodiscard]] Position wanted() const { return {target, schema, table()->digests}; }
  [[nodiscard]] LivePtr open_live(const LiveOptions& options) const {
    LivePtr live = open_worker(state, schema, target->version, options, call);
    state.weights->vet(target->metadata);
    return live;
  }
};

// For a rank that verifies its parts by itself. An engine's loader decides which tensors it needs.
LiveOptions partial_options(const SubscriberState& state) {
  LiveOptions options = state.live_options(state.engine ? Coverage::kPart : Coverage::kSlice);
  options.has_partial_digests = true;
  return options;
}

void check_against(const LiveWeights& live, SubscriberState& state, GroupCall& call) {
  std::vector<std::string> names = state.position()->differing(live, digest_together(live, call));
  if (!names.empty()) state.invalidate(std::move(names));
}

Preparation build(const LivePtr& live, TileSource& tiles, BuildOptions options, const Task& task) {
  options.spill_folder = task.state.options.cache_dir.value_or(default_temporary_folder());
  UpdateBuilder builder(live, tiles, std::move(options));
  while (!builder.is_done()) {
    builder.verify(add_up_together(builder.run_pass(task.call), builder, task.call));
    if (!builder.overwritten().empty() && task.state.position())
      task.state.invalidate(builder.overwritten());
  }
  require_room_for_results(builder, task.call);
  Position position = builder.position_after(task.target);
  PendingWrite write = builder.finish();
  std::vector<std::string> changed = task.schema->names(write.changed_tensors());
  Preparation prepared{std::move(write), std::move(position), std::move(changed)};
  prepared.loses_old_cells = holds_inexact_cells(*live);
  prepared.loads_most = builder.loads_most();
  prepared.verify_time = builder.computing_time();
  return prepared;
}

BuildOptions build_options(const Task& task) {
  return build_options_for(*task.target, task.state.position(), task.is_retry);
}

// `copy` is the private copy, or null if the rank needs none.
Preparation from_stream(const LivePtr& live, const std::shared_ptr<const LocalCopy>& copy,
                        const Task& task) {
  if (task.state.mirror) task.state.mirror->discard_if_private();
  StreamTiles tiles(*task.state.client, task.target, {task.is_retry, task.early, copy});
  Preparation prepared = build(live, tiles, build_options(task), task);
  prepared.found = tiles.found();
  if (copy && !prepared.write.patch().has_every_change()) prepared.private_copy = copy;
  return prepared;
}

// The group's digests check what its ranks read, so they verify the mirror only after a failure.
// Nothing checks what an engine's rank reads.
Preparation from_mirror(const LivePtr& live, const Task& task) {
  SubscriberState& state = task.state;
  state.private_copy.clear();
  const bool verifies = task.is_retry || state.engine;
  MirrorTiles tiles(*state.mirror, task.wanted(),
                    verifies ? MirrorSync::Trust::kNone : MirrorSync::Trust::kClaim,
                    state.position().has_value());
  BuildOptions options = build_options(task);
  if (state.engine) {
    tiles.hold(task.call.deadline);
    options.first_pass = BuildPass::kReplay;
  }
  Preparation prepared = build(live, tiles, std::move(options), task);
  prepared.reads_mirror = tiles.has_pulled() && !prepared.write.patch().has_every_change();
  task.reader().count_download(tiles.downloaded_bytes());
  return prepared;
}

std::string remedy_for(const TensorMap& live) {
  const Split split = suggest_split(live);
  if (split.rules.empty()) return "No even split would spare it that.";
  return fmt::format("Publishing with split={} would spare it that.", describe(split));
}

// How a rank comes by the old values that it needs beyond its own weights.
struct CopyPlan {
  bool uses_mirror = false;
  std::vector<Part> blocks;  // Or else these are in its private copy.
};

// A chunk of the smallest profile decodes only against all of its old values. `whole` are tensors
// that the rank needs all of anyway.
CopyPlan plan_copy(const LiveWeights& live, const std::vector<std::size_t>& whole,
                   const Task& task) {
  SubscriberState& state = task.state;
  const std::vector<std::size_t> split = live.map().split_tensors();
  // A version that has lost its table can be reached only by an anchor, which needs no old values.
  Profile profile = Profile::kSliceable;
  if (!split.empty()) catch_damage([&] { profile = task.table()->profile; });
  const bool needs_cuts = live.has_partial_digests() || profile == Profile::kSmallest;

  CopyPlan plan{.uses_mirror = needs_cuts};
  std::optional<std::size_t> misfit = split.empty() ? std::nullopt : std::optional(split[0]);
  std::uint64_t copy_bytes = 0;
  if (const auto sums = needs_cuts ? task.cut_sums() : nullptr) {
    plan.blocks = blocks_to_copy(live.map(), *sums, whole);
    misfit.reset();
    for (const Part& block : plan.blocks) {
      copy_bytes += volume(block.box.extent) * cell_bytes((*task.schema)[block.tensor].dtype);
      if (!misfit && live.map().is_split(block.tensor) &&
          !sums->partial_digest(live.map(), block.tensor))
        misfit = block.tensor;
    }
    plan.uses_mirror = state.mirror && copy_bytes > task.schema->dense_bytes() / kLargestCopyPart;
  }
  if (plan.uses_mirror && !state.mirror) {
    fail<UnsupportedError>(
        "the ranks split tensor {}, and the stream's profile is 'smallest'. Give them a cache_dir "
        "for a mirror. {} So would the profile 'sliceable'.",
        quote((*task.schema)[misfit.value()].name), remedy_for(live.map()));
  }
  if (misfit && needs_cuts && !std::exchange(state.has_warned, true)) {
    state.warning = fmt::format(
        "this rank holds a part of tensor {} that the stream is not cut for, so it keeps {}. {}",
        quote((*task.schema)[*misfit].name),
        plan.uses_mirror ? "a mirror of the whole model"
                         : fmt::format("a private copy of {} bytes", copy_bytes),
        remedy_for(live.map()));
  }
  return plan;
}

std::shared_ptr<const LocalCopy> pull_copy(const CopyPlan& plan, const Task& task) {
  return task.state.private_copy.pull(plan.blocks, *task.state.client, task.target, task.is_retry,
                                      task.call);
}

// Only a stream that has cuts can verify a slice that no group completes.
LivePtr open_weights(const Task& task) {
  const SubscriberState& state = task.state;
  refresh_for(*state.weights, *task.schema);
  const auto is_whole = [](const ShardInfo& shard) {
    return shard.box.extent == cell_shape(shard.dtype, shard.shape);
  };
  if (task.call.ranks.is_alone() && task.target->cuts &&
      !std::ranges::all_of(state.weights->shards(), is_whole)) {
    LivePtr slice = task.open_live(partial_options(state));
    if (!slice->map().split_tensors().empty()) return slice;
  }
  return task.open_live(state.live_options(task.call.ranks.coverage()));
}

Preparation prepare_weights(const Task& task) {
  const LivePtr live = open_weights(task);
  const CopyPlan plan = plan_copy(*live, {}, task);
  return plan.uses_mirror ? from_mirror(live, task)
                          : from_stream(live, pull_copy(plan, task), task);
}

// The loader may do anything to the engine, so it is watched in the commit, when nothing is served.
Preparation prepare_trace(const Task& task) {
  SubscriberState& state = task.state;
  if (state.engine->has_traced(*task.schema) && state.position()) state.invalidate();
  Position position = task.wanted();
  const std::optional<std::vector<std::string>>& only = state.options.only;
  const std::vector<std::size_t> tensors = followed_tensors(*task.schema, only, *state.weights);
  const LivePtr nothing = task.open_live({.only = std::vector<std::string>()});
  EngineLoad load{.traced = task.schema->names(tensors),
                  .is_subset = only.has_value(),
                  .sums = task.cut_sums()};
  if (load.sums) {
    // This downloads no bucket, but shows before the pause whether there is a way to the version.
    state.client->fetch({.target = task.target, .tensors = tensors, .is_pipelined = true},
                        task.call);
  } else {
    task.reader().count_download(
        state.mirror->pull_exactly(task.target, task.call.deadline).info.bytes);
  }

  return {PendingWrite(nothing), std::move(position), *load.traced, std::nullopt, load, !load.sums};
}

Preparation prepare_engine(const Task& task) {
  SubscriberState& state = task.state;
  const Schema& schema = *task.schema;
  std::optional<std::vector<std::string>> reloaded = state.engine->reloaded(schema);
  if (!reloaded) return prepare_trace(task);
  const LivePtr live = task.open_live(partial_options(state));
  if (reloaded->empty() && !live->followed().empty() && live->map().split_tensors().empty()) {
    LiveOptions options = state.live_options(Coverage::kWhole);
    options.only = schema.names(live->followed());
    return from_stream(std::make_shared<LiveWeights>(*state.weights, task.schema, options), nullptr,
                       task);
  }

  if (state.is_at(*task.target)) check_against(*live, state, task.call);
  if (state.is_at(*task.target)) return {PendingWrite(live), *state.position()};
  const CopyPlan plan = plan_copy(*live, state.engine->read_by_reload(schema), task);
  const std::shared_ptr<const LocalCopy> copy = plan.uses_mirror ? nullptr : pull_copy(plan, task);
  Preparation prepared = plan.uses_mirror ? from_mirror(live, task) : from_stream(live, copy, task);
  // Nothing shows which version the tensors hold that only the loader can write.
  if (!reloaded->empty()) prepared.found.reset();
  std::erase_if(*reloaded, [&](const std::string& name) {
    const std::size_t tensor = schema.find(name).value();
    return state.position() &&
           state.position()->digests[tensor] == prepared.position.digests[tensor];
  });
  if (reloaded->empty()) return prepared;
  prepared.load = EngineLoad{.changed = *reloaded};
  prepared.reads_mirror = plan.uses_mirror;
  prepared.private_copy = copy;
  std::ranges::move(*reloaded, std::back_inserter(prepared.changed_tensors));
  std::ranges::sort(prepared.changed_tensors);
  return prepared;
}

}  // namespace

// An engine's ranks each work alone, since they may hold parts that nothing completes.
Preparation prepare_version(SubscriberState& state, const PrepareRequest& request,
                            GroupCall& call) {
  const std::shared_ptr<const Schema> schema =
      state.client->reader().schema(*request.target, call.deadline);
  if (!state.engine) return prepare_weights({request, state, call, schema});
  GroupCall alone(call.threads(), call.deadline);
  return prepare_engine({request, state, alone, schema});
}

void check_position(SubscriberState& state, GroupCall& call) {
  if (!state.position()) return;
  const std::shared_ptr<const Schema> schema = state.position()->schema;
  if (!state.engine) {
    refresh_for(*state.weights, *schema);
    const bool is_slice = !state.position()->partial_digests.empty();
    const LiveOptions options =
        is_slice ? partial_options(state) : state.live_options(call.ranks.coverage());
    return check_against(
        *open_worker(state, schema, state.position()->manifest->version, options, call), state,
        call);
  }
  if (!state.engine->reloaded(*schema)) return state.invalidate();
  GroupCall alone(call.threads(), call.deadline);
  check_against({*state.weights, schema, partial_options(state)}, state, alone);
}

}  // namespace sparsesync
