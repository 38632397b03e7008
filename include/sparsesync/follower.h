#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/runtime.h"
#include "sparsesync/store.h"
#include "sparsesync/subscriber.h"

// An engine takes part with an EngineRank beside each rank's weights, and an EngineServer through
// which a Follower reaches those ranks. The text that passes between them is opaque.
namespace sparsesync {

// What an engine has in its devices' memory. It unmaps some while a trainer has the devices.
enum class EngineMemory : std::uint8_t { kAll, kWeightsOnly, kNoWeights };

// Only the thread that runs the rank's model may call, so no call meets a forward pass.
class EngineRank {
 public:
  // `subscribe` is called at the first update, and at the first one after forget_weights().
  explicit EngineRank(std::function<std::shared_ptr<Subscriber>()> subscribe);
  ~EngineRank();
  EngineRank(const EngineRank&) = delete;
  EngineRank& operator=(const EngineRank&) = delete;

  // It prepares on a thread of its own, and so returns at once unless it is told to commit. A
  // failed update is part of the answer, and is not thrown.
  std::string answer(const std::string& request);
  // Comes before memory is unmapped, and after it is mapped again.
  void set_memory(EngineMemory memory);
  // Comes before anything else overwrites or drops the weights.
  void forget_weights();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// A running inference server. One thread at a time calls, and a failure is thrown as an Error.
class EngineServer {
 public:
  virtual ~EngineServer() = default;
  [[nodiscard]] virtual std::string name() const = 0;

  // What EngineRank::answer returns on every rank of every replica, always in the same order.
  virtual std::vector<std::string> ask_ranks(const std::string& request,
                                             const Deadline& deadline) = 0;
  // Whoever has paused it.
  virtual bool is_paused(const Deadline& deadline) = 0;
  virtual void pause(const Deadline& deadline) = 0;
  // Passes on the request that writes the weights, for an engine that has a route for such writes.
  virtual void commit(const std::string& request, const Deadline& deadline) {
    ask_ranks(request, deadline);
  }
  // Drops all that was computed from the old weights, for requests that are under way too.
  virtual void clear_caches(const Deadline& deadline) = 0;
  // Tells the server's clients what it holds: a version's number, or "unverified".
  virtual void label(const std::string& text, const Deadline& deadline) = 0;
  virtual void resume(const Deadline& deadline) = 0;
};

struct FollowerOptions {
  std::optional<int> max_paused;  // How many servers it may pause at once. By default, all.
};

// Brings running servers to a version of a stream. Any thread may call.
class Follower {
 public:
  Follower(std::shared_ptr<Store> store, const std::vector<std::shared_ptr<EngineServer>>& servers,
           const FollowerOptions& options = {});

  // Brings every server that it can to the version, or to the newest, and then throws if one
  // failed. A server that may hold a mix of versions stays paused, and so does one that somebody
  // else has paused.
  std::uint64_t sync(std::optional<std::uint64_t> version = {}, const CallOptions& call = {});
  // Whether every server was last seen holding a version, and not paused by this follower.
  [[nodiscard]] bool is_ready() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace sparsesync
