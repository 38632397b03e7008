#include "sync/live_weights.h"

#include "base/fail.h"

namespace sparsesync {

LiveWeights::LiveWeights(const std::shared_ptr<Store>& store, std::shared_ptr<Target> target,
                         SubscriberOptions chosen)
    : options(std::move(chosen)), weights(std::move(target)) {
  require_thread_count(options.threads);
  if (!weights) fail<std::invalid_argument>("the weights are null");
  if (options.only && options.only->empty()) {
    fail<std::invalid_argument>("'only' is empty. Leave it out to follow every tensor");
  }
  if (auto* loader = dynamic_cast<Loader*>(weights.get())) {
    engine.emplace(*weights, *loader, mirror.emplace(store, options));
  } else if (!Team(options.group).is_alone() && options.cache_dir) {
    mirror.emplace(store, options);
  }
}

std::optional<std::uint64_t> LiveWeights::version() const {
  const std::lock_guard lock(version_mutex_);
  return version_;
}

void LiveWeights::hold(std::optional<Holding> holding) {
  held_ = std::move(holding);
  const std::lock_guard lock(version_mutex_);
  version_ = held_ ? std::optional(held_->manifest->version) : std::nullopt;
}

void LiveWeights::disprove() {
  ++generation;
  hold(std::nullopt);
}

}  // namespace sparsesync
