#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "base/waiting.h"
#include "follow/engine_server.h"
#include "mirror/mirror_sync.h"

namespace sparsesync {

struct FollowerOptions {
  std::string engine = "vllm";     // Or sglang.
  std::string in_flight = "keep";  // Or abort, or wait.
  std::optional<fs::path> mirror;  // For an engine that reloads a folder.
  MirrorSyncOptions mirroring;
};

struct Switched {
  std::string url;
  Seconds pause{0};
};

struct FollowerReport {
  ManifestPtr manifest;
  std::vector<Switched> switched;  // Leaves out servers that had the version.
};

// Keeps running servers at a version of a stream. Each is paused, switched and resumed by itself,
// so that none waits for another. Any thread may call.
class Follower {
 public:
  Follower(std::shared_ptr<Store> store, const std::vector<std::string>& urls,
           const FollowerOptions& options);

  // Brings every server that it can to the version, or to the newest, and then throws if one
  // failed. Only a server that may hold a mix of versions is left paused.
  FollowerReport sync(std::optional<std::uint64_t> version, const Deadline& deadline);
  // Returns within a second or so, and sooner if the stream moves on from the last sync.
  void await_newer(const Deadline& deadline);
  // Whether every server was last seen serving a version that this has given it.
  [[nodiscard]] bool is_ready() const { return is_ready_; }

 private:
  struct Member {
    std::unique_ptr<EngineServer> server;
    ManifestPtr serves;
    bool is_silent = false;
    bool is_paused = false;  // By us, or it may be.
    std::optional<Seconds> pause;
    std::exception_ptr failure;
  };
  using Action = std::function<void(Member&, const Deadline&)>;

  void for_each(const std::vector<Member*>& members, const Action& action,
                const Deadline& deadline);
  static void check(Member& member, const Deadline& deadline);
  static void update(Member& member, const ManifestPtr& version, const Deadline& deadline);
  static void resume(Member& member, const Deadline& deadline);
  void throw_failures() const;

  CallMutex call_mutex_;
  StreamReader reader_;
  std::optional<MirrorSync> mirror_sync_;
  std::vector<Member> members_;
  ManifestPtr last_;
  std::atomic<bool> is_ready_ = false;
};

}  // namespace sparsesync
