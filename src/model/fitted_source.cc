#include "model/fitted_source.h"

#include <algorithm>

#include "backend/backend.h"
#include "base/fail.h"
#include "model/model_facts.h"
#include "model/padding.h"
#include "model/roles.h"

namespace sparsesync {
namespace {

bool is_half(DType dtype) {
  return dtype == DType::kBF16 || dtype == DType::kF16;
}

// A tensor that a copy of this shape could be tied to.
bool could_be_tied(const TensorSpec& tensor, const Shape& shape) {
  return (tensor.shape == shape || differ_in_rows(tensor, shape)) && is_vocabulary(tensor);
}

bool hold_same_cells(const Source& source, std::size_t one, std::size_t other) {
  const ShardInfo& shard = source.shards()[one];
  if (shard.dtype != source.shards()[other].dtype || shard.shape != source.shards()[other].shape)
    return false;
  const TileGrid grid(shard.box.extent);
  Buffer first;
  Buffer second;
  for (std::uint64_t tile = 0; tile < grid.count(); ++tile) {
    if (!std::ranges::equal(source.read(one, grid.tile(tile), first),
                            source.read(other, grid.tile(tile), second)))
      return false;
  }
  return true;
}

}  // namespace

std::set<std::string> Fit::from_base() const {
  std::set<std::string> names = kept;
  names.insert(shortened.begin(), shortened.end());
  return names;
}

std::vector<std::string> Fit::advice(std::string_view base, std::string_view weights) const {
  std::vector<std::string> said;
  const auto say = [&](const std::set<std::string>& names, std::string_view text) {
    if (names.empty()) return;
    said.push_back(fmt::format(fmt::runtime(text),
                               quote_some(std::vector(names.begin(), names.end())), base, weights));
  };
  if (!prefix.empty())
    say({prefix}, "{0}: a prefix in only one of {1} and {2}. The names of {1} are used.");
  say(tied, "{0}: only in {1}, where it equals the embedding. It is taken to be tied to that.");
  say(kept, "{0}: only in {1}, and not in {2}. The values of {1} are kept.");
  say(added, needs_full_version
                 ? "{0}: only in {2}, and not in {1}. This version is therefore sent in full."
                 : "{0}: only in {2}, and not in {1}, and therefore left out.");
  say(padded, "{0}: the rows in {2} are more or fewer than in {1}. The rest is taken for padding.");
  say(widened,
      "{0}: FP32 in {1} and 16 bits in {2}, and therefore widened. A stream for 16-bit workers "
      "should start with their dtype.");
  if (needs_full_version)
    say(unlike,
        "{0}: of another dtype in {2} than in {1}. This version is therefore sent in full.");
  return said;
}

FittedSource::FittedSource(Source& weights, FitOptions options, CallContext& context)
    : Viewing(weights), weights_(weights), options_(options), context_(context) {
  fit_batch();
}

bool FittedSource::advance() {
  if (!has_ended_ && weights_.advance()) {
    fit_batch();
    return true;
  }
  if (is_one_pass() && !std::exchange(has_ended_, true)) {
    views.clear();
    add_missing();
    return true;
  }
  // A checkpoint notices here that it was written to.
  if (!fit_.kept.empty()) options_.base.advance();
  return false;
}

void FittedSource::fit_batch() {
  views.clear();
  const std::vector<ShardInfo>& shards = weights_.shards();
  const std::vector<ShardInfo>& tensors = options_.tensors != nullptr ? *options_.tensors : shards;
  // The usual case must not pay for the others.
  is_needless_ = !is_one_pass() &&
                 !match_shards(tensors, {&options_.schema, Casting::kFromF32}).differences.any();
  if (is_needless_) return;
  decide(tensors);
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name = checkpoint_name(shards[shard].name);
    const Fate& fate = fates_.at(name);
    if (fate.tensor) {
      const TensorSpec& tensor = options_.schema[*fate.tensor];
      add_view(shard, tensor, tensor.name == name ? shards[shard].name : tensor.name);
    } else if (!fate.is_left_out) {
      views.add(weights_, shard, shards[shard]);
    } else if (copies_.contains(name)) {
      sum_copy(shard, copies_.at(name));
    }
  }
  if (!is_one_pass()) add_missing();
  views.keep_ties();
}

void FittedSource::decide(const std::vector<ShardInfo>& tensors) {
  if (base_shards_.empty()) {
    for (std::size_t shard = 0; shard < options_.base.shards().size(); ++shard) {
      base_shards_[checkpoint_name(options_.base.shards()[shard].name)] = shard;
    }
  }
  bridge_.learn(tensors);
  fit_.prefix = bridge_.prefix();
  std::set<std::size_t> known_memory;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<std::size_t> found = bridge_.find(tensors[i]);
    if (!found) continue;
    const TensorSpec& tensor = options_.schema[*found];
    const std::string name = checkpoint_name(tensors[i].name);
    fates_[name] = {found};
    given_.try_emplace(*found, tensors[i]);
    known_memory.insert(tensors[i].tied_to.value_or(i));
    fit_.is_renamed = fit_.is_renamed || name != tensor.name;
    if (options_.is_full) continue;
    const bool is_short = tensors[i].shape < tensor.shape;
    if (differ_in_rows(tensor, tensors[i].shape) && tensors[i].dtype != DType::kF64 &&
        (!is_short || base_supplies(tensor))) {
      fit_.padded.insert(tensor.name);
      if (is_short) fit_.shortened.insert(tensor.name);
    } else if (tensor.shape != tensors[i].shape) {
      has_other_shapes_ = true;
    }
    if (is_half(tensors[i].dtype) && tensor.dtype == DType::kF32) fit_.widened.insert(tensor.name);
    if (is_half(tensors[i].dtype) && is_half(tensor.dtype) && tensors[i].dtype != tensor.dtype)
      fit_.unlike.insert(tensor.name);
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = checkpoint_name(tensors[i].name);
    if (fates_.contains(name)) continue;
    const bool is_second_name = known_memory.contains(tensors[i].tied_to.value_or(i));
    fates_[name] = is_second_name ? Fate{.is_left_out = true} : fate_of_unknown(tensors[i]);
  }
}

FittedSource::Fate FittedSource::fate_of_unknown(const ShardInfo& tensor) {
  const std::string name = checkpoint_name(tensor.name);
  if (options_.is_full) return {};
  if (is_vocabulary({name, tensor.dtype, tensor.shape}) &&
      !has_trait(weights_, name, Trait::kOptional)) {
    for (const TensorSpec& other : options_.schema.tensors()) {
      if (!could_be_tied(other, tensor.shape) ||
          !can_cast(tensor.dtype, DType::kBF16, Casting::kFromAnyFloat) ||
          !(is_half(other.dtype) || other.dtype == DType::kF32)) {
        continue;
      }
      copies_[name] = {name, other.dtype, {std::min(other.shape, tensor.shape)}};
      return {.is_left_out = true};
    }
  }
  fit_.added.insert(name);
  return {.is_left_out =
              options_.additions == Additions::kLeftOut ||
              (options_.additions == Additions::kLeftOutIfIdle && is_training_only(name))};
}

void FittedSource::add_view(std::size_t shard, const TensorSpec& tensor, std::string name) {
  ShardInfo view = weights_.shards()[shard];
  if (fit_.padded.contains(tensor.name)) {
    if (view.shape[0] > tensor.shape[0]) {
      view = without_padding(weights_, shard, tensor,
                             "If the vocabulary has grown, publish a full version.");
    }
    view.shape = tensor.shape;
  }
  if (fit_.widened.contains(tensor.name)) view.dtype = tensor.dtype;
  view.name = std::move(name);
  views.add(weights_, shard, std::move(view));
}

void FittedSource::sum_copy(std::size_t shard, const TensorSpec& copy) {
  const std::optional<Box> box = intersect(weights_.shards()[shard].box, whole_box(copy.shape));
  if (!box) return;
  const Schema schema({copy});
  const CastSource cast(weights_, schema, std::array{Part{0, weights_.shards()[shard].box, shard}});
  copy_sums_.emplace_back(
      copy.name,
      PartSum{0, *box, read_parts({cast, schema}, std::array{Part{0, *box}}, context_)[0]});
}

void FittedSource::add_missing() {
  const Schema& schema = options_.schema;
  // Names that are only on one side, and others only on the other, are more likely a mistake than
  // a new head. A model can vouch for its own.
  const auto is_vouched_for = [&](const std::string& name) {
    return is_training_only(name) || has_trait(weights_, name, Trait::kOptional);
  };
  if (given_.empty() ||
      (given_.size() < schema.size() && !std::ranges::all_of(fit_.added, is_vouched_for)))
    return;
  fit_.needs_full_version =
      options_.additions == Additions::kAccepted && !is_one_pass() && !has_other_shapes_ &&
      (!fit_.added.empty() || (options_.accepts_other_floats && !fit_.unlike.empty()));
  for (std::size_t number = 0; number < schema.size(); ++number) {
    const TensorSpec& tensor = schema[number];
    if (given_.contains(number)) {
      if (fit_.shortened.contains(tensor.name)) add_from_base(tensor, given_.at(number).shape[0]);
    } else if (!add_as_tied(tensor) && may_keep(tensor)) {
      fit_.kept.insert(tensor.name);
      add_from_base(tensor, 0);
    }
  }
}

bool FittedSource::base_supplies(const TensorSpec& tensor) const {
  const auto base = base_shards_.find(tensor.name);
  return base != base_shards_.end() && options_.base.shards()[base->second].shape == tensor.shape &&
         (options_.keepable == nullptr || options_.keepable->contains(tensor.name));
}

bool FittedSource::may_keep(const TensorSpec& tensor) const {
  if (!base_supplies(tensor)) return false;
  if (options_.keepable != nullptr) return true;
  // What looked like a copy of a tied head is more likely this tensor under a wrong name.
  const auto is_alike = [&](const auto& copy) { return could_be_tied(tensor, copy.second.shape); };
  if (std::ranges::any_of(copies_, is_alike) && !has_trait(weights_, tensor.name, Trait::kUnused))
    return false;
  // A model that lacks a part of the base's layers computes something else than the base does.
  const ModelFacts* facts = facts_of(weights_);
  if (facts != nullptr && !facts->has_trait(tensor.name, Trait::kUnused) &&
      !facts->has_trait(tensor.name, Trait::kOwn) &&
      !is_scale({tensor.name, tensor.dtype, tensor.shape}, options_.base.shards())) {
    return false;
  }
  // Codes and their scales change together, and the scales of floats are computed.
  if (!is_weight_scale({tensor.name, tensor.dtype, tensor.shape}, options_.base.shards()))
    return true;
  std::string_view module = module_of(tensor.name);
  if (module.ends_with(".weight")) module = module_of(module);
  const std::string prefix = std::string(module) + ".";
  const std::vector<TensorSpec>& all = options_.schema.tensors();
  const auto first = std::ranges::lower_bound(all, prefix, {}, &TensorSpec::name) - all.begin();
  for (auto given = given_.lower_bound(static_cast<std::size_t>(first));
       given != given_.end() && all[given->first].name.starts_with(prefix); ++given) {
    if (!all[given->first].name.ends_with("bias")) return false;
  }
  return true;
}

// A base may have both names of a tied tensor, where save_pretrained writes one. The other must not
// stay behind. It returns whether the base has the tensor tied to one that is given.
bool FittedSource::add_as_tied(const TensorSpec& tensor) {
  if (!options_.may_be_tied || !is_vocabulary(tensor) || tensor.shape.size() != 2 ||
      !base_shards_.contains(tensor.name))
    return false;
  for (const auto& [number, given] : given_) {
    const TensorSpec& other = options_.schema[number];
    if (!are_alike(tensor, other) || !is_vocabulary(other) ||
        role_of(other).kind != LayerKind::kEmbedding || !base_shards_.contains(other.name) ||
        !hold_same_cells(options_.base, base_shards_.at(tensor.name),
                         base_shards_.at(other.name))) {
      continue;
    }
    if (is_one_pass()) return true;
    fit_.tied.insert(tensor.name);
    if (fit_.padded.contains(other.name)) fit_.padded.insert(tensor.name);
    if (fit_.widened.contains(other.name)) fit_.widened.insert(tensor.name);
    const std::string name = checkpoint_name(given.name);
    for (std::size_t shard = 0; shard < weights_.shards().size(); ++shard) {
      if (checkpoint_name(weights_.shards()[shard].name) == name)
        add_view(shard, tensor, tensor.name);
    }
    if (fit_.shortened.contains(other.name)) add_from_base(tensor, given.shape[0]);
    return true;
  }
  return false;
}

// One rank takes each, and the others need not read it.
void FittedSource::add_from_base(const TensorSpec& tensor, std::int64_t first_row) {
  const std::size_t shard = base_shards_.at(tensor.name);
  if (shard % options_.ranks != options_.rank) return;
  ShardInfo view = options_.base.shards()[shard];
  view.name = tensor.name;
  if (first_row != 0) {
    const auto given = given_.find(options_.schema.find(tensor.name).value());
    if (given != given_.end()) {
      if (checkpoint_name(given->second.name) == tensor.name) view.name = given->second.name;
      if (!fit_.widened.contains(tensor.name)) view.dtype = given->second.dtype;
    }
    view.box.offset[0] = first_row;
    view.box.extent[0] -= first_row;
  }
  views.add(options_.base, shard, std::move(view));
}

Schema FittedSource::copies() const {
  std::vector<TensorSpec> specs;
  specs.reserve(copies_.size());
  for (const auto& copy : copies_) specs.push_back(copy.second);
  return Schema(std::move(specs));
}

std::vector<PartSum> FittedSource::sums_of_copies() const {
  const Schema schema = copies();
  std::vector<PartSum> sums;
  for (const auto& [name, sum] : copy_sums_)
    sums.emplace_back(sum).tensor = schema.find(name).value();
  return sums;
}

void FittedSource::require_true_copies(const TensorDigests& of_copies, const Schema& schema,
                                       const TensorDigests& digests) const {
  std::size_t number = 0;
  for (const auto& [name, copy] : copies_) {
    const std::uint64_t digest = of_copies[number++];
    bool is_copy = false;
    for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
      is_copy = is_copy || (digests[tensor] == digest && schema[tensor].shape == copy.shape);
    }
    if (is_copy) continue;
    fail<MismatchError>(
        "the base lacks tensor {}, as it would a tied one, but that differs from the tensor that "
        "it would be tied to. If it has been untied, publish a full version.",
        quote(name));
  }
}

void FittedSource::require_true_copies() {
  if (copies_.empty()) return;
  const Schema& schema = options_.schema;
  std::vector<Part> parts = match_shards(shards(), {&schema, Casting::kFromAnyFloat}).parts;
  std::erase_if(parts, [&](const Part& part) { return !is_vocabulary(schema[part.tensor]); });
  const CastSource cast(*this, schema, parts);
  const TensorMap map(cast, schema, Coverage::kPart);
  require_true_copies(
      add_up(copies(), sums_of_copies()), schema,
      add_up(schema, map.held(), sum_tensors(map, map.held(), context_), OnDoubt::kThrow));
}

}  // namespace sparsesync
