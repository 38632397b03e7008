#include "subscribe/worker_fit.h"

#include "base/fail.h"
#include "base/hash.h"
#include "model/fitted_target.h"
#include "model/model_facts.h"
#include "model/names.h"

namespace sparsesync {
namespace {

// The stream's tensors that the model would not load. Before the trainer's first version, they
// also include the model's own that the base lacks.
std::set<std::string> find_left_out(const Source& weights, const Schema& schema,
                                    std::uint64_t version) {
  std::set<std::string> left_out;
  const ModelFacts* facts = facts_of(weights);
  if (facts == nullptr) return left_out;
  const Differences differences =
      match_shards(with_names_of(schema, weights.shards()), {&schema}).differences;
  require_as_saved(weights, differences.unknown,
                   "Have the trainer publish its model with no base, or load a mirror.");
  for (const std::string& name : differences.missing) {
    if (facts->has_trait(name, Trait::kUnused)) left_out.insert(name);
  }
  for (const std::string& name : differences.unknown) {
    if (is_training_only(name) || (version == 0 && facts->has_trait(name, Trait::kOptional)))
      left_out.insert(name);
  }
  // Otherwise it is another model.
  if (differences.missing.size() == schema.size()) left_out.clear();
  return left_out;
}

// A rank that holds other layers than the rest cannot tell what nobody loads.
std::set<std::string> common_left_out(std::set<std::string> mine, GroupCall& call) {
  Buffer names;
  for (const std::string& name : mine) put_sized(names, bytes_of(name));
  Buffer message;
  if (!mine.empty()) put_fixed(message, hash64(names));
  if (!call.ranks.agrees(std::move(message))) mine.clear();
  return mine;
}

// `only` may have the names that the worker's tensors have in memory, or in its own checkpoint.
std::vector<std::string> stream_names(const std::vector<std::string>& only, const Source& weights,
                                      const FittedTarget& fitted, const Schema& schema) {
  std::map<std::string, std::string> in_stream;
  for (std::size_t shard = 0; shard < fitted.shards().size(); ++shard) {
    in_stream[checkpoint_name(fitted.own_name(shard))] = fitted.shards()[shard].name;
  }
  const ModelFacts* facts = facts_of(weights);
  std::vector<std::string> names;
  for (const std::string& given : only) {
    const std::string name = checkpoint_name(given);
    const bool is_converted = facts != nullptr && !schema.find(name);
    for (const std::string& own : is_converted ? facts->shard_names(name) : std::vector{name}) {
      names.push_back(in_stream.contains(own) ? in_stream[own] : own);
    }
  }
  return names;
}

}  // namespace

std::shared_ptr<const LiveWeights> open_worker(SubscriberState& state,
                                               const std::shared_ptr<const Schema>& schema,
                                               std::uint64_t version, LiveOptions options,
                                               GroupCall& call) {
  Target& weights = *state.weights;
  const bool may_leave_out = !options.only;
  if (may_leave_out && !call.ranks.is_alone())
    options.left_out = common_left_out(find_left_out(weights, *schema, version), call);
  std::shared_ptr<const LiveWeights> live;
  try {
    live = std::make_shared<LiveWeights>(weights, schema, options);
  } catch (const MismatchError&) {
    if (state.engine) throw;
    const auto fitted = std::make_shared<FittedTarget>(weights, *schema);
    if (may_leave_out && call.ranks.is_alone())
      options.left_out = find_left_out(weights, *schema, version);
    if (options.only) options.only = stream_names(*options.only, weights, *fitted, *schema);
    options.owner = fitted;
    live = std::make_shared<LiveWeights>(*fitted, schema, options);
  }
  std::vector<std::string> unsaid;
  for (const std::string& name : options.left_out) {
    if (state.named_left_out.insert(name).second) unsaid.push_back(name);
  }
  if (!unsaid.empty()) {
    state.warning += fmt::format(
        "{}{}: in only one of the stream and the model, and passed over, as from_pretrained would.",
        state.warning.empty() ? "" : " ", quote_some(unsaid));
  }
  return live;
}

void require_room_for_results(const UpdateBuilder& builder, CallContext& context) {
  const TensorMap& map = builder.live().map();
  const auto* fitted = dynamic_cast<const FittedTarget*>(&map.source());
  if (fitted == nullptr) return;
  std::set<std::size_t> narrower;
  for (const std::size_t tensor : map.held()) {
    if (fitted->is_narrower(map.shards(tensor)[0])) narrower.insert(tensor);
  }
  const auto check = [&](std::size_t tensor, Bytes cells) {
    fitted->require_room_for(map.shards(tensor)[0], cells);
  };
  builder.visit_results(narrower, check, context);
}

bool holds_inexact_cells(const LiveWeights& live) {
  const auto* fitted = dynamic_cast<const FittedTarget*>(&live.target());
  return fitted != nullptr && fitted->has_inexact_cells();
}

}  // namespace sparsesync
