#include "subscribe/preparation.h"

#include <algorithm>

#include "base/fail.h"
#include "mirror/mirror_tiles.h"
#include "ranks/totals.h"
#include "stream/stream_tiles.h"

namespace sparsesync {
namespace {

using LivePtr = std::shared_ptr<const LiveWeights>;

LiveOptions partial_options(const SubscriberState& state) {
  LiveOptions options = state.live_options(Coverage::kPart);
  options.has_partial_digests = true;
  return options;
}

std::optional<std::size_t> first_split_tensor(const TensorMap& live) {
  for (const std::size_t tensor : live.held()) {
    if (live.is_split(tensor)) return tensor;
  }
  return std::nullopt;
}

void check_against(const LiveWeights& live, SubscriberState& state, GroupCall& call) {
  const TensorDigests measured =
      live.add_up(live.followed(), gather_sums(live.measure(call), *live.schema(), call));
  if (!state.position()->matches(live, measured)) state.invalidate();
}

class Preparer {
 public:
  Preparer(SubscriberState& state, StreamClient& client, const PrepareRequest& request,
           GroupCall& call)
      : state_(state),
        client_(client),
        request_(request),
        target_(*request.target),
        call_(call),
        schema_(client.reader().schema(target_, call.deadline)) {}

  Preparation for_weights() {
    refresh_for(*state_.weights, *schema_);
    const LivePtr live = open_live(state_.live_options(call_.ranks.coverage()));
    if (!needs_mirror(live->map())) return from_stream(live);
    // The group's digests check what its ranks read, so they verify the mirror only after a
    // failure.
    MirrorTiles tiles =
        mirror_tiles(request_.is_retry ? MirrorSync::Trust::kNone : MirrorSync::Trust::kClaim);
    return from_mirror(live, tiles);
  }

  // Whole tensors are checked by their digests, and parts against a mirror that was checked so.
  Preparation for_engine() {
    std::optional<std::vector<std::string>> reloaded = state_.engine->reloaded(*schema_);
    if (!reloaded) return for_trace();
    const LivePtr live = open_live(partial_options(state_));
    if (reloaded->empty() && !live->followed().empty() && !first_split_tensor(live->map())) {
      state_.mirror->discard_if_private();
      LiveOptions options = state_.live_options(Coverage::kWhole);
      options.only = schema_->names(live->followed());
      return from_stream(std::make_shared<LiveWeights>(*state_.weights, schema_, options));
    }
    if (state_.is_at(target_)) check_against(*live, state_, call_);
    if (state_.is_at(target_)) return {PendingWrite(live), *state_.position()};

    MirrorTiles tiles = mirror_tiles(MirrorSync::Trust::kNone);
    tiles.hold(call_.deadline);
    Preparation prepared = from_mirror(live, tiles);
    std::erase_if(*reloaded, [&](const std::string& name) {
      const std::size_t tensor = schema_->find(name).value();
      return state_.position() &&
             state_.position()->digests[tensor] == prepared.position.digests[tensor];
    });
    if (!reloaded->empty()) prepared.load.emplace();
    std::ranges::move(*reloaded, std::back_inserter(prepared.changed_tensors));
    std::ranges::sort(prepared.changed_tensors);
    return prepared;
  }

 private:
  [[nodiscard]] LivePtr open_live(const LiveOptions& options) const {
    auto live = std::make_shared<LiveWeights>(*state_.weights, schema_, options);
    state_.weights->vet(target_.metadata);
    return live;
  }

  [[nodiscard]] std::shared_ptr<const Table> table() const {
    return client_.reader().table(target_, target_.data, call_.deadline);
  }
  [[nodiscard]] Position wanted() const { return {request_.target, schema_, table()->digests}; }

  // Only all of a chunk's old values can decode it in the smallest profile.
  [[nodiscard]] bool needs_mirror(const TensorMap& live) const {
    const std::optional<std::size_t> split = first_split_tensor(live);
    // A version that has lost its table can be reached only by an anchor, which needs no old
    // values.
    Profile profile = Profile::kSliceable;
    if (split) catch_damage([&] { profile = table()->profile; });
    if (profile == Profile::kSliceable) return false;
    if (state_.mirror) return true;
    fail<UnsupportedError>(
        "the ranks split tensor {}, and the stream's profile is 'smallest'. Give them a cache_dir "
        "for a mirror, or publish with the profile 'sliceable'.",
        quote((*schema_)[split.value()].name));
  }

  [[nodiscard]] MirrorTiles mirror_tiles(MirrorSync::Trust trust) const {
    return {*state_.mirror, wanted(), trust, state_.position().has_value()};
  }

  Preparation from_stream(const LivePtr& live) {
    StreamTiles tiles(client_, request_.target, request_.is_retry, request_.early);
    Preparation prepared = build(live, tiles);
    prepared.found = tiles.found();
    return prepared;
  }

  Preparation from_mirror(const LivePtr& live, MirrorTiles& tiles) {
    Preparation prepared = build(live, tiles);
    prepared.has_read_mirror = tiles.has_pulled();
    client_.reader().count_download(tiles.downloaded_bytes());
    return prepared;
  }

  // The loader may do anything to the engine, so it is watched in the commit, when nothing is
  // served.
  Preparation for_trace() {
    if (state_.engine->has_traced(*schema_) && state_.position()) state_.invalidate();
    Position position = wanted();
    const std::optional<std::vector<std::string>>& only = state_.options.only;
    const std::vector<std::string> names =
        schema_->names(followed_tensors(*schema_, only, *state_.weights));
    const LivePtr nothing = open_live({.only = std::vector<std::string>()});
    client_.reader().count_download(state_.mirror->pull(target_.version, call_.deadline).bytes);
    return {PendingWrite(nothing), std::move(position), names, std::nullopt,
            EngineLoad{names, only.has_value()}};
  }

  Preparation build(const LivePtr& live, TileSource& tiles) {
    UpdateBuilder builder(live, tiles,
                          build_options_for(target_, state_.position(), request_.is_retry));
    while (!builder.is_done()) {
      builder.verify(gather_sums(builder.run_pass(call_), *schema_, call_));
      if (!builder.matches_expected() && state_.position()) state_.invalidate();
    }
    Position position = builder.position_after(request_.target);
    PendingWrite write = builder.finish();
    std::vector<std::string> changed = schema_->names(write.changed_tensors());
    return {std::move(write), std::move(position), std::move(changed)};
  }

  SubscriberState& state_;
  StreamClient& client_;
  const PrepareRequest& request_;
  const Manifest& target_;
  GroupCall& call_;
  std::shared_ptr<const Schema> schema_;
};

}  // namespace

// An engine's ranks each work alone, since they may hold parts that nothing completes.
Preparation prepare_version(SubscriberState& state, StreamClient& client,
                            const PrepareRequest& request, GroupCall& call) {
  if (!state.engine) return Preparer(state, client, request, call).for_weights();
  GroupCall alone(call.threads(), call.deadline);
  return Preparer(state, client, request, alone).for_engine();
}

void check_position(SubscriberState& state, GroupCall& call) {
  if (!state.position()) return;
  const std::shared_ptr<const Schema> schema = state.position()->schema;
  if (!state.engine) {
    refresh_for(*state.weights, *schema);
    return check_against({*state.weights, schema, state.live_options(call.ranks.coverage())}, state,
                         call);
  }
  if (!state.engine->reloaded(*schema)) return state.invalidate();
  GroupCall alone(call.threads(), call.deadline);
  check_against({*state.weights, schema, partial_options(state)}, state, alone);
}

}  // namespace sparsesync
