#include "sync/stage.h"

#include <set>

#include "base/fail.h"
#include "delta/intake.h"

namespace sparsesync {
namespace {

Schema select(const Schema& schema, const std::vector<std::string>& names, const Source& weights) {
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
  std::vector<TensorSpec> tensors;
  tensors.reserve(chosen.size());
  for (const std::size_t tensor : chosen) tensors.push_back(schema[tensor]);
  return Schema(std::move(tensors));
}

class Stager {
 public:
  Stager(Courier& courier, const ManifestPtr& target, const StageOptions& options, Work& work)
      : courier_(courier),
        target_(target),
        options_(options),
        work_(work),
        schema_(courier.reader().schema(*target, work.deadline)) {}

  StagedVersion run(Target& weights) {
    weights.refresh();
    std::optional<Schema> only;
    if (options_.only != nullptr) only = select(*schema_, *options_.only, weights);
    result_.staged =
        std::make_unique<Staged>(weights, schema_, only ? &*only : nullptr,
                                 Sides{"the stream", "the worker",
                                       "Follow this model's stream, or name a subset in 'only'."},
                                 options_.patch_bytes);
    Staged& staged = *result_.staged;

    // Trusting the last digests saves a pass. The replay reads the live bytes in any case.
    const bool guesses = can_guess();
    TensorDigests live = guesses ? options_.believed->digests : staged.measure(work_);
    if (!guesses) check_belief(live);
    Request request{target_, staged.tensors(), &live, true, options_.is_retry};
    request.tensors = add(request, !guesses);
    check_belief(staged.live_digests());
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
  [[nodiscard]] bool has_belief() const {
    return options_.believed && options_.believed->digests.size() == schema_->size() &&
           options_.believed->manifest->schema == target_->schema;
  }

  [[nodiscard]] bool can_guess() const {
    return has_belief() && !options_.is_retry &&
           options_.believed->manifest->stream == target_->stream &&
           options_.believed->manifest->version <= target_->version;
  }

  void check_belief(const TensorDigests& live) const {
    if (!has_belief()) return;
    for (const std::size_t tensor : result_.staged->tensors()) {
      if (live[tensor] != options_.believed->digests[tensor]) return options_.on_disproved();
    }
  }

  // Returns the tensors that did not reach their digests.
  std::vector<std::size_t> add(const Request& request, bool finds_version) {
    Delivery delivery = courier_.fetch(request, work_);
    if (finds_version && delivery.live_version) {
      result_.live = {courier_.reader().manifest(*delivery.live_version, work_.deadline),
                      *request.live};
    }
    result_.result = {target_, delivery.chain.digests};
    result_.staged->require_ties_hold(delivery.chain.digests);
    return result_.staged->add(std::move(delivery.chain), request.tensors, work_);
  }

  std::vector<std::size_t> add_from_anchor(const Request& request) {
    try {
      return add({target_, request.tensors, nullptr, false, true}, false);
    } catch (const MismatchError&) {
      return request.tensors;
    }
  }

  Courier& courier_;
  const ManifestPtr& target_;
  const StageOptions& options_;
  Work& work_;
  std::shared_ptr<const Schema> schema_;
  StagedVersion result_;
};

}  // namespace

StagedVersion stage_version(Courier& courier, const ManifestPtr& target, Target& weights,
                            const StageOptions& options, Work& work) {
  return Stager(courier, target, options, work).run(weights);
}

}  // namespace sparsesync
