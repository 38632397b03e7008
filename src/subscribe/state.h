#pragma once

#include <mutex>

#include "base/waiting.h"
#include "mirror/mirror_sync.h"
#include "ranks/collective.h"
#include "sparsesync/subscriber.h"
#include "subscribe/engine.h"
#include "subscribe/private_copy.h"

namespace sparsesync {

// The version that some weights held before they were found not to, or before a write failed.
struct LostVersion {
  ManifestPtr manifest;
  std::vector<std::string> overwritten;
};

// What a Subscriber shares with the updates that it has prepared. All but version() needs `mutex`.
class SubscriberState {
 public:
  SubscriberState(std::shared_ptr<Store> store, std::shared_ptr<Target> target,
                  SubscriberOptions chosen);

  [[nodiscard]] GroupCall start_call(int threads, const CallOptions& call) const {
    return {threads, Deadline(call, options.runtime), options.group};
  }
  [[nodiscard]] LiveOptions live_options(Coverage coverage) const;

  [[nodiscard]] const std::optional<Position>& position() const { return position_; }
  [[nodiscard]] bool is_at(const Manifest& version) const {
    return position_ && position_->is_at(version);
  }
  [[nodiscard]] std::optional<std::uint64_t> version() const;
  void set_position(std::optional<Position> position);
  // Gives up the position, and with it every update that was prepared.
  void invalidate(std::vector<std::string> overwritten = {});
  // Until the next position.
  [[nodiscard]] const std::optional<LostVersion>& lost() const { return lost_; }

  const SubscriberOptions options;
  const std::shared_ptr<Target> weights;
  CallMutex mutex;
  const std::shared_ptr<StreamClient> client;
  PrivateCopy private_copy{options.cache_dir};
  // The ranks of a host share it in their cache_dir. An engine that has none gets a private one.
  std::optional<MirrorSync> mirror;
  std::optional<Engine> engine;
  // Why this rank keeps a copy of any weights, and which it passes over. It is said once, with the
  // next update.
  std::string warning;
  bool has_warned = false;
  std::set<std::string> named_left_out;
  std::uint64_t generation = 0;  // An update is valid only in the generation that prepared it.

 private:
  std::optional<Position> position_;
  std::optional<LostVersion> lost_;
  mutable std::mutex version_mutex_;
  std::optional<std::uint64_t> version_;
};

}  // namespace sparsesync
