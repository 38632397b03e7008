#pragma once

#include <deque>

#include "base/waiting.h"
#include "follow/driver.h"
#include "follow/shared_mirror.h"

namespace sparsesync {

struct FleetServers {
  std::vector<std::shared_ptr<EngineServer>> servers;
  std::shared_ptr<SharedMirror> mirror;  // That some of them may reload.
  bool take_adapters = true;
};

struct FollowOptions {
  std::optional<std::uint64_t> version;  // Or else the newest.
  std::optional<Seconds> step_timeout;
  std::optional<Seconds> verify_every;  // See time_between_verifications.
};

// Each is called on the thread that called the fleet.
struct FleetListener {
  Warn warn = [](std::string_view) {};
  std::function<void(const std::string& server, const Switched&)> on_switch = [](auto&, auto&) {};
  std::function<void(std::optional<std::uint64_t>)> on_ready_version = [](auto) {};
};

// A follower's servers, each driven by a thread of its own so that none waits for another. Any
// thread may call.
class Fleet {
 public:
  Fleet(std::shared_ptr<Store> store, FleetServers servers, const FollowerOptions& options);

  // As Follower::sync.
  std::uint64_t sync(std::optional<std::uint64_t> version, const Deadline& deadline,
                     const FleetListener& listener = {});
  // Keeps the servers at the version, or at the newest, through every failure that may pass. It
  // ends by throwing another failure, or what the deadline throws.
  void follow(const FollowOptions& options, const Deadline& deadline,
              const FleetListener& listener);
  // The oldest version that a server serves. Absent unless all of them serve one.
  [[nodiscard]] std::optional<std::uint64_t> ready_version() const;
  [[nodiscard]] std::vector<WorkerState> workers() const;

 private:
  using Lane = std::function<void(const Deadline&)>;
  using Event = std::function<void(const FleetListener&)>;

  // Returns once all have ended. If one throws, it stops the others, and throws that.
  void run(const std::vector<Lane>& lanes, const Deadline& deadline, const FleetListener& listener);
  void post(Event event);
  void warn(std::string message);

  ManifestPtr find_target(std::optional<std::uint64_t> version, const Deadline& deadline);
  void set_target(ManifestPtr target);
  void await_newer(const ManifestPtr& target, const Deadline& deadline);
  void check(std::size_t server, const Deadline& deadline);
  void update(std::size_t server, const ManifestPtr& target, const Deadline& deadline);
  // Names the server in what the step throws, and notes what it serves afterwards.
  void on_server(std::size_t server, const std::function<void(Driver&)>& step);

  CallMutex call_mutex_;
  StreamReader reader_;
  std::shared_ptr<SharedMirror> mirror_;
  bool takes_adapters_;
  PausePlaces places_;
  std::deque<Driver> drivers_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::optional<ManifestPtr> target_;  // Null if it cannot be had.
  std::vector<ManifestPtr> served_;
  std::deque<Event> events_;
};

}  // namespace sparsesync
