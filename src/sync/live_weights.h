#pragma once

#include <mutex>

#include "base/waiting.h"
#include "sync/engine_stage.h"

namespace sparsesync {

// What a Subscriber shares with the updates that it has prepared. All but version() needs a turn.
class LiveWeights {
 public:
  LiveWeights(const std::shared_ptr<Store>& store, std::shared_ptr<Target> target,
              SubscriberOptions chosen);

  [[nodiscard]] Work make_work(int threads, const CallOptions& call) const {
    return {threads, Deadline(call, options.runtime), options.group};
  }

  [[nodiscard]] const std::optional<Holding>& held() const { return held_; }
  [[nodiscard]] std::optional<std::uint64_t> version() const;
  void hold(std::optional<Holding> holding);
  // Gives up the version, and with it every update that was prepared.
  void disprove();

  const SubscriberOptions options;
  const std::shared_ptr<Target> weights;
  Turnstile turnstile;
  std::optional<HostMirror> mirror;
  std::optional<EngineStager> engine;
  std::uint64_t generation = 0;  // An update is valid only in the generation that prepared it.

 private:
  std::optional<Holding> held_;
  mutable std::mutex version_mutex_;
  std::optional<std::uint64_t> version_;
};

}  // namespace sparsesync
