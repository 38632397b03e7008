#include "sync/stage.h"

#include <set>

#include "base/fail.h"

namespace sparsesync {
namespace {

std::vector<std::size_t> select(const Schema& schema, const std::vector<std::string>& names,
                                const Source& weights) {
  std::set<std::size_t> chosen;
  std::vector<std::string> unknown;
  for (const std::string& name : names) {
    if (const std::optional<std::size_t> tensor = schema.find(checkpoint_name(name))) {
      chosen.insert(*tensor);
    } else {
      unknown.push_back(name);
    }
  }
  // A checkpoint leaves out the second name of a tied tensor.
  const std::vector<ShardInfo>& shards = weights.shards();
  std::set<std::size_t> followed_memory;
  std::map<std::string, std::size_t> memory_of;
  for (std::size_t i = 0; i < shards.size() && !unknown.empty(); ++i) {
    const std::string name = checkpoint_name(shards[i].name);
    memory_of[name] = shards[i].tied_to.value_or(i);
    if (chosen.contains(schema.find(name).value_or(SIZE_MAX)))
      followed_memory.insert(memory_of[name]);
  }
  std::erase_if(unknown, [&](const std::string& name) {
    const auto memory = memory_of.find(checkpoint_name(name));
    return memory != memory_of.end() && followed_memory.contains(memory->second);
  });
  if (!unknown.empty()) {
    fail<MismatchError>("'only' names {}, which the stream does not have. Use checkpoint names.",
                        quote_some(unknown));
  }
  return {chosen.begin(), chosen.end()};
}

// `live` goes by `schema`, which a full version may have changed since the belief was formed.
void check_belief(const Staged& staged, const Schema& schema, const TensorDigests& live,
                  const StageOptions& options) {
  if (!options.believed) return;
  const Holding& believed = *options.believed;
  const bool is_same_schema = believed.schema.get() == &schema;
  for (const std::size_t tensor : staged.tensors()) {
    const auto then = is_same_schema ? tensor : believed.schema->find(schema[tensor].name);
    if (!then || live[tensor] != believed.digests[*then]) return options.on_disproved();
  }
}

// A bucket turned out to be lost or damaged, with the replay already under way.
class BadBucket : public std::exception {};

class Stager {
 public:
  Stager(Courier& courier, const ManifestPtr& target, const StageOptions& options,
         bool is_pipelined, Work& work)
      : courier_(courier),
        target_(target),
        options_(options),
        is_pipelined_(is_pipelined),
        work_(work),
        schema_(courier.reader().schema(*target, work.deadline)) {}

  StagedVersion run(Target& weights) {
    result_.staged = make_staged(weights, schema_, options_);
    Staged& staged = *result_.staged;
    weights.vet(target_->metadata);
    needs_copy_ = needs_copy();

    // Trusting the last digests saves a pass. The replay reads the live bytes in any case.
    const bool guesses = can_guess();
    TensorDigests live = guesses ? options_.believed->digests : staged.measure(work_);
    if (!guesses) check_belief(staged, *schema_, live, options_);
    Request request{target_, staged.tensors(), &live, true, options_.is_retry, is_pipelined_};
    request.tensors = add(request, !guesses);
    check_belief(staged, *schema_, staged.live_digests(), options_);
    if (!request.tensors.empty()) {
      result_.live.reset();
      live = staged.live_digests();
      request.tensors = add(request, false);
    }
    // Even sound objects did not lead there, so one of them lies. An anchor may come after it.
    if (!request.tensors.empty() && options_.is_retry) request.tensors = add_from_anchor(request);
    if (!request.tensors.empty()) fail_wrong_result(*schema_, request.tensors);
    result_.changed_tensors = schema_->names(staged.changed_tensors());
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool can_guess() const {
    if (!options_.believed || options_.is_retry) return false;
    const Manifest& held = *options_.believed->manifest;
    return held.schema == target_->schema && held.stream == target_->stream &&
           held.version <= target_->version;
  }

  // Only all of a chunk's old values can decode it in the smallest profile.
  bool needs_copy() {
    if (work_.team.is_alone()) return false;
    const Layout& layout = result_.staged->layout();
    const std::vector<std::size_t> held = layout.held();
    const auto split = std::find_if(held.begin(), held.end(),
                                    [&](std::size_t tensor) { return layout.is_split(tensor); });
    // A version that has lost its table can be reached only by an anchor, which needs no old
    // values.
    if (split == held.end() || catch_damage([&] { std::ignore = table(); })) return false;
    if (table()->profile == Profile::kSliceable) return false;
    if (options_.with_copy) return true;
    fail<UnsupportedError>(
        "the ranks split tensor {}, and the stream's profile is 'smallest'. Give them a cache_dir "
        "for a mirror, or publish with the profile 'sliceable'.",
        quote((*schema_)[*split].name));
  }

  [[nodiscard]] std::shared_ptr<const Table> table() const {
    return courier_.reader().table(*target_, target_->payload, work_.deadline);
  }

  // Returns the tensors that did not reach their digests.
  std::vector<std::size_t> add(const Request& request, bool finds_version) {
    return needs_copy_ ? add_from_copy(request) : add_from_stream(request, finds_version);
  }

  std::vector<std::size_t> add_from_copy(const Request& request) {
    Staged& staged = *result_.staged;
    Chain chain{schema_, table()->digests, std::vector<Start>(schema_->size())};
    result_.result = {target_, schema_, chain.digests};
    staged.require_ties_hold(chain.digests);
    bool is_behind = false;
    for (const std::size_t tensor : staged.own(request.tensors)) {
      if (request.live != nullptr && (*request.live)[tensor] == chain.digests[tensor]) continue;
      chain.starts[tensor].origin = Origin::kBase;
      is_behind = true;
    }
    if (!is_behind) return staged.add(std::move(chain), request.tensors, work_);
    // The copy is let go before the other ranks are waited for, since one may be waiting for it.
    options_.with_copy(target_, [&](std::shared_ptr<const Source> copy) {
      chain.base = std::make_shared<const Base>(std::move(copy), schema_);
      if (chain.base->layout.differences().any()) fail_wrong_result(*schema_, request.tensors);
      staged.replay(std::move(chain), request.tensors, work_,
                    {.base_is_near = options_.believed.has_value()});
    });
    result_.reads_copy = true;
    return staged.verify(request.tensors, work_);
  }

  std::vector<std::size_t> add_from_stream(const Request& request, bool finds_version) {
    Request mine = request;
    mine.tensors = result_.staged->own(request.tensors);
    Delivery delivery = courier_.fetch(mine, work_);
    if (finds_version && delivery.live_version) {
      result_.live = {courier_.reader().manifest(*delivery.live_version, work_.deadline), schema_,
                      *request.live};
    }
    result_.result = {target_, schema_, delivery.chain.digests};
    result_.staged->require_ties_hold(delivery.chain.digests);
    ReplayHooks hooks;
    if (delivery.under_way) {
      hooks.changed_share =
          static_cast<double>(target_->changed) / static_cast<double>(schema_->total_cells() + 1);
      hooks.before_wave = [&](const Chunk& last) {
        if (catch_damage([&] { delivery.under_way->await(last.tensor, last.tile); }))
          throw BadBucket();
      };
    }
    if (options_.preview != nullptr && options_.preview->suits(*result_.staged)) {
      hooks.recall =
          std::bind_front(&Preview::take, options_.preview, std::cref(result_.staged->layout()),
                          work_.deadline.runtime().now());
    }
    return result_.staged->add(std::move(delivery.chain), request.tensors, work_, hooks);
  }

  std::vector<std::size_t> add_from_anchor(const Request& request) {
    try {
      std::vector<std::size_t> failed;
      // A rank's own shards may be all that stood in the way, and the base has whole tensors.
      const Request afresh{target_, request.tensors, nullptr, !work_.team.is_alone(), true};
      work_.team.together(work_.deadline, [&] { failed = add(afresh, false); });
      return failed;
    } catch (const MismatchError&) {
      return request.tensors;
    }
  }

  Courier& courier_;
  const ManifestPtr& target_;
  const StageOptions& options_;
  bool is_pipelined_;
  bool needs_copy_ = false;
  Work& work_;
  std::shared_ptr<const Schema> schema_;
  StagedVersion result_;
};

}  // namespace

std::vector<std::size_t> followed_tensors(const Schema& schema,
                                          const std::vector<std::string>* only,
                                          const Source& weights) {
  return only != nullptr ? select(schema, *only, weights) : schema.all();
}

std::unique_ptr<Staged> make_staged(Target& weights, const std::shared_ptr<const Schema>& schema,
                                    const StageOptions& options) {
  choose_names(weights, *schema);
  weights.refresh();
  std::optional<Schema> only;
  if (options.only != nullptr) {
    std::vector<TensorSpec> tensors;
    for (const std::size_t tensor : select(*schema, *options.only, weights))
      tensors.push_back((*schema)[tensor]);
    only.emplace(std::move(tensors));
  }
  const Sides sides{
      "the stream", "the worker",
      "Give the worker the trainer's model in the stream's dtypes, or name a subset in 'only'. "
      "If you passed a Hugging Face state_dict(), pass its module. "
      "To keep some tensors in FP32, give the publisher a base."};
  return std::make_unique<Staged>(weights, schema, only ? &*only : nullptr, sides,
                                  options.patch_bytes, options.share);
}

StagedVersion stage_version(Courier& courier, const ManifestPtr& target, Target& weights,
                            const StageOptions& options, Work& work) {
  // A rank cannot start again by itself, so it gets around damage before the replay begins.
  if (!work.team.is_alone()) return Stager(courier, target, options, false, work).run(weights);
  try {
    return Stager(courier, target, options, !options.is_retry, work).run(weights);
  } catch (const BadBucket&) {
    // The sound buckets are kept, and this time the plan goes around the others.
    return Stager(courier, target, options, false, work).run(weights);
  }
}

void check_holding(Target& weights, const StageOptions& options, Work& work) {
  if (!options.believed) return;
  const std::unique_ptr<Staged> staged = make_staged(weights, options.believed->schema, options);
  check_belief(*staged, *options.believed->schema, staged->measure(work), options);
}

}  // namespace sparsesync
