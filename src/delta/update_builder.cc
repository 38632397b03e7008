#include "delta/update_builder.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/scope_exit.h"
#include "base/thread_scratch.h"
#include "delta/chain_source.h"

namespace sparsesync {
namespace {

// A tensor that overlaps another keeps its patch whatever the budget, since writing its neighbour
// spoils its old values.
Patch empty_patch_for(const LiveWeights& live) {
  std::vector<bool> is_essential(live.shards().size());
  for (const std::size_t tensor : live.map().held()) {
    if (!live.overlaps(tensor)) continue;
    for (const std::size_t shard : live.map().shards(tensor)) is_essential[shard] = true;
  }
  return {live.patch_budget_bytes(), std::move(is_essential)};
}

std::uint64_t least_patch_bytes(const Chain& chain, const Part& part, const TensorMap& live) {
  const std::size_t width = cell_bytes(live.schema()[part.tensor].dtype);
  const std::uint64_t dense = 2 * volume(part.box.extent) * width;
  const Origin origin = chain.starts[part.tensor].origin;
  if (origin != Origin::kLive) return origin == Origin::kResult && chain.is_result_near ? 0 : dense;
  if (chain.starts[part.tensor].first_delta >= chain.deltas.size()) return 0;
  const auto likely = static_cast<std::uint64_t>(chain.changed_share * static_cast<double>(dense));
  // The changes of a split tensor may all be another rank's.
  const std::uint64_t changed =
      live.is_split(part.tensor) ? 0 : chain.deltas.back()->changed(part.tensor);
  return std::clamp(changed * (4 + 2 * width), std::min(likely, dense), dense);
}

// A tie may exist on this rank only, so a second name can be open when the first is not.
std::vector<std::size_t> first_names(const TensorMap& map,
                                     const std::vector<std::size_t>& tensors) {
  std::set<std::size_t> names;
  for (const std::size_t tensor : tensors) {
    if (map.holds(tensor)) names.insert(names.end(), map.first_name(tensor));
  }
  return {names.begin(), names.end()};
}

// Takes from the front of `rest` the cells that lie before the tile, in whole rows of tiles. A
// part's partner tells which it came from.
std::vector<Part> take_before(TilePlace end, std::span<Part>& rest, const Schema& schema) {
  std::vector<Part> taken;
  for (; !rest.empty() && rest.front().tensor < end.tensor; rest = rest.subspan(1)) {
    taken.push_back(std::move(rest.front()));
  }
  if (rest.empty() || end.tile == 0) return taken;
  const TileGrid grid(schema.cells(end.tensor));
  if (end.tile >= grid.count()) return taken;
  const std::int64_t end_row = grid.tile(end.tile).offset[0];
  for (auto part = rest.begin(); part != rest.end() && part->tensor == end.tensor; ++part) {
    const std::int64_t rows = std::min(end_row - part->box.offset[0], part->box.extent[0]);
    if (rows <= 0) continue;
    taken.emplace_back(*part).box.extent[0] = rows;
    part->box.offset[0] += rows;
    part->box.extent[0] -= rows;
  }
  return taken;
}

// A part that does not fit the cuts has no digest to reach, but comes from a verified copy.
bool is_part_right(const Chain& chain, std::size_t tensor, std::uint64_t reached) {
  return chain.starts[tensor].origin == Origin::kResult ||
         (!chain.partial_digests.empty() && reached == chain.partial_digests[tensor]);
}

double cells_in(std::span<const Part> parts) {
  std::uint64_t cells = 0;
  for (const Part& part : parts) cells += volume(part.box.extent);
  return static_cast<double>(cells);
}

}  // namespace

BuildOptions build_options_for(const Manifest& target, std::optional<Position> expected,
                               bool is_retry) {
  const bool trusts = !is_retry && expected && expected->leads_to(target);
  return {std::move(expected), trusts ? BuildPass::kReplay : BuildPass::kMeasure,
          is_retry ? BuildPass::kFromScratch : BuildPass::kRepair};
}

UpdateBuilder::UpdateBuilder(std::shared_ptr<const LiveWeights> live, TileSource& source,
                             BuildOptions options)
    : live_(std::move(live)),
      source_(source),
      options_(std::move(options)),
      pass_(options_.first_pass),
      open_(live_->followed()),
      patch_(empty_patch_for(*live_)) {
  if (options_.expected && pass_ != BuildPass::kMeasure)
    live_digests_ = options_.expected->measured_digests();
}

template <typename Act>
auto UpdateBuilder::timed(CallContext& context, Act act) {
  const Seconds start = context.deadline.runtime().now();
  auto result = act();
  computing_time_ += context.deadline.runtime().now() - start;
  return result;
}

PassSums UpdateBuilder::run_pass(CallContext& context) {
  if (pass_ == BuildPass::kMeasure)
    return {timed(context, [&] { return live_->measure(context); })};
  const std::vector<std::size_t> tensors = first_names(live_->map(), open_);
  forget(tensors);
  // The source lets go before the ranks meet, since another rank may be waiting for its mirror.
  const ScopeExit ends_pass([&] { source_.end_pass(); });
  return replay(begin_pass(tensors, context), live_->map().parts(tensors), context);
}

Chain UpdateBuilder::begin_pass(std::vector<std::size_t> tensors, CallContext& context) {
  const bool is_from_scratch = pass_ == BuildPass::kFromScratch;
  const bool has_digests = !is_from_scratch && !live_digests_.empty();
  try {
    return source_.begin_pass(
        {pass_, live_->map(), std::move(tensors), has_digests ? &live_digests_ : nullptr,
         live_->has_partial_digests(),
         options_.expected ? std::optional(options_.expected->manifest->version) : std::nullopt},
        context);
  } catch (const MismatchError&) {
    // That there is no anchor to start from is not what went wrong first.
    if (is_from_scratch) fail_wrong_result(*live_->schema(), open_);
    throw;
  }
}

PassSums UpdateBuilder::replay(Chain chain, std::vector<Part> parts, CallContext& context) {
  live_->require_ties_hold(chain.digests);
  plan_patch(chain, parts);

  std::vector<PartSum> live;
  for (Part& part : parts) {
    part.partner = live.size();
    live.push_back({part.tensor, part.box});
  }
  std::vector<PartSum> result = live;

  // Each batch is what has arrived while the one before was replayed.
  const ReplayJob job{chain, live_->map(), "verifying the update", source_.decoded(), &patch_};
  const double all_cells = cells_in(parts) + 1;
  const ScopeExit ends_batches([&] { context.batch = {}; });
  context.batch.size = 0;
  for (std::span<Part> rest = parts; !rest.empty();) {
    const std::vector<Part> batch = take_before(source_.await_more(), rest, *live_->schema());
    context.batch = {context.batch.start + context.batch.size, cells_in(batch) / all_cells};
    const std::vector<ReplayedPart> replayed =
        timed(context, [&] { return replay_parts(job, batch, context); });
    for (std::size_t i = 0; i < batch.size(); ++i) {
      live[batch[i].partner].sum += replayed[i].live_sum;
      result[batch[i].partner].sum += replayed[i].new_sum;
      if (!replayed[i].is_sound) result[batch[i].partner].is_known = false;
    }
  }
  replays_.push_back({std::move(chain), result});
  live_->add_tied_sums(live);
  live_->add_tied_sums(result);
  return {std::move(live), std::move(result)};
}

void UpdateBuilder::plan_patch(const Chain& chain, std::span<const Part> parts) {
  std::uint64_t least_bytes = 0;
  bool is_first_load = !options_.expected;
  double loaded_cells = 0;
  for (const Part& part : parts) {
    least_bytes += least_patch_bytes(chain, part, live_->map());
    const Start start = chain.starts[part.tensor];
    if (start.origin == Origin::kAnchor || start.origin == Origin::kBase)
      loaded_cells += cells_in({&part, 1});
    if (start.origin == Origin::kLive && start.first_delta < chain.deltas.size())
      is_first_load = false;
  }
  if (replays_.empty()) loads_most_ = 2 * loaded_cells > cells_in(parts);
  if (options_.spill_folder && replays_.empty() && !is_first_load) {
    patch_.spill_to(live_->target(), *options_.spill_folder);
  }
  patch_.expect(least_bytes);
}

// Drops what earlier passes made of tensors that are replayed again.
void UpdateBuilder::forget(const std::vector<std::size_t>& tensors) {
  if (replays_.empty()) return;
  std::vector<bool> is_dropped(live_->shards().size());
  for (const std::size_t tensor : tensors) {
    for (const std::size_t shard : live_->map().shards(tensor)) is_dropped[shard] = true;
  }
  patch_.drop(is_dropped);
  for (PendingWrite::Replay& earlier : replays_) {
    std::erase_if(earlier.results, [&](const PartSum& part) {
      return std::ranges::binary_search(tensors, part.tensor);
    });
  }
}

void UpdateBuilder::verify(const PassDigests& found) {
  live_digests_.resize(found.live.size());
  for (const std::size_t tensor : open_) live_digests_[tensor] = found.live[tensor];
  if (options_.expected && overwritten_.empty())
    overwritten_ = options_.expected->differing(*live_, live_digests_);
  if (found.result) close_reached(*found.result);
  is_done_ = pass_ == options_.last_pass || (pass_ != BuildPass::kMeasure && open_.empty());
  pass_ = static_cast<BuildPass>(static_cast<int>(pass_) + (is_done_ ? 0 : 1));
}

void UpdateBuilder::close_reached(const TensorDigests& reached) {
  const Chain& chain = replays_.back().chain;
  const TensorDigests& wanted = chain.digests;
  if (reached_digests_.empty()) reached_digests_ = wanted;
  std::erase_if(open_, [&](std::size_t tensor) {
    reached_digests_[tensor] = reached[tensor];
    if (live_->has_partial_digests() && live_->map().is_split(tensor)) {
      return is_part_right(chain, live_->map().first_name(tensor), reached[tensor]);
    }
    return reached[tensor] == wanted[tensor];
  });
}

Position UpdateBuilder::position_after(ManifestPtr version) const {
  return {std::move(version), live_->schema(), replays_.back().chain.digests,
          live_->has_partial_digests() ? reached_digests_ : TensorDigests()};
}

void UpdateBuilder::visit_results(const std::set<std::size_t>& tensors,
                                  const std::function<void(std::size_t, Bytes)>& visit,
                                  CallContext& context) const {
  if (!open_.empty()) return;
  for (const PendingWrite::Replay& replay : replays_) {
    std::vector<Part> parts;
    for (const PartSum& part : replay.results) {
      if (tensors.contains(part.tensor)) parts.push_back({part.tensor, part.box});
    }
    const auto replay_chunk = [&](const Chunk& chunk) {
      thread_local auto& live = make_thread_scratch<Buffer>();
      thread_local auto& result = make_thread_scratch<Buffer>();
      visit(chunk.tensor,
            replay.chain.replay(chunk, live_->map().read(chunk.tensor, chunk.box, live), result));
      return 0;
    };
    map_chunks(*live_->schema(), parts, context,
               {"verifying the update", window_cells_of(live_->target())}, replay_chunk,
               [](const Chunk&, int) {});
  }
}

PendingWrite UpdateBuilder::finish() {
  if (!open_.empty()) fail_wrong_result(*live_->schema(), open_);
  return PendingWrite(live_, std::move(patch_), std::move(replays_));
}

PassDigests add_up_alone(PassSums sums, const UpdateBuilder& builder) {
  PassDigests found{builder.live().add_up(builder.open_tensors(), std::move(sums.live))};
  if (sums.result)
    found.result = builder.live().add_up(builder.open_tensors(), std::move(*sums.result));
  return found;
}

void run_passes(UpdateBuilder& builder, CallContext& context) {
  while (!builder.is_done()) builder.verify(add_up_alone(builder.run_pass(context), builder));
}

PendingWrite build_update(Target& weights, const Chain& chain,
                          std::optional<std::uint64_t> patch_bytes, CallContext& context) {
  ChainTiles tiles(chain);
  UpdateBuilder builder(
      std::make_shared<LiveWeights>(weights, chain.schema, LiveOptions{.patch_bytes = patch_bytes}),
      tiles, {});
  run_passes(builder, context);
  return builder.finish();
}

}  // namespace sparsesync
