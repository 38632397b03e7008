#pragma once

#include <future>

#include "follow/messages.h"
#include "sparsesync/follower.h"

namespace sparsesync {

struct RankFailure {
  ErrorKind kind = ErrorKind::kStore;
  std::string message;
  bool is_refusal = false;  // The engine's loader turned the version down before any write.
};

// Of a std::exception.
RankFailure describe_failure(const std::exception_ptr& failure);

struct RankHooks {
  std::function<std::shared_ptr<Subscriber>()> subscribe;
  std::function<void()> enter_thread = [] {};  // Runs first on each thread that prepares.
  std::function<RankFailure(const std::exception_ptr&)> describe = describe_failure;
};

// An EngineRank, with the hooks that another language needs. A preparation may outlive it.
class Rank {
 public:
  explicit Rank(RankHooks hooks) : hooks_(std::move(hooks)) {}
  ~Rank() { job_.stop.request_stop(); }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  // An error or a warning is told until a request that does not commit has been answered.
  std::string answer(const std::string& request);
  void set_memory(EngineMemory memory);
  void forget_weights();

 private:
  struct Outcome {
    std::shared_ptr<Update> update;
    Seconds duration;
    double end_time;  // In seconds since 1970.
  };
  struct Job {
    WantedVersion wanted;
    std::stop_source stop;
    std::shared_future<Outcome> outcome;  // Invalid if there is no job.
  };

  void start(const WantedVersion& wanted);
  bool is_prepared(const WantedVersion& wanted);
  void commit(const WantedVersion& wanted);
  void write_prepared();
  void cancel();
  std::string status_text();

  RankHooks hooks_;
  std::shared_ptr<Subscriber> subscriber_;
  EngineMemory memory_ = EngineMemory::kAll;
  Job job_;
  WorkerState state_;  // Its version and digest are those of the last commit.
  RankStatus status_{.has_follower_pause = false};
};

}  // namespace sparsesync
