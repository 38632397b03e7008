#pragma once

#include <mutex>
#include <semaphore>

#include "base/secrets.h"
#include "follow/messages.h"
#include "format/records.h"
#include "sparsesync/follower.h"

namespace sparsesync {

using Warn = std::function<void(std::string_view)>;
// Has a place for each server that may be paused at once.
using PausePlaces = std::counting_semaphore<>;

inline constexpr Seconds kTimeForShortCall{30};

struct Switched {
  ManifestPtr version;
  Seconds pause{0};
  bool was_stopped = false;  // By somebody else, so the follower has not resumed it.
};

// Takes one server of any engine from version to version. It labels and resumes the server only
// once every rank has said that it holds the version. One thread at a time may call, and any thread
// may ask for its state.
class Driver {
 public:
  Driver(std::shared_ptr<EngineServer> server, PausePlaces& places, Warn warn)
      : server_(std::move(server)),
        places_(places),
        warn_(std::move(warn)),
        own_{.name = hide_secrets(name())} {}

  // Finds out whether it still holds its version, and ends a pause that a failure has left.
  void check(const Deadline& deadline);
  // Comes after check(). Once it pauses the server, nothing interrupts it.
  Switched update(const ManifestPtr& version, const Deadline& deadline);
  // Has the ranks verify their idle weights in the background, if that is due. The next check()
  // finds any that are wrong.
  void verify(std::optional<Seconds> interval, const Deadline& deadline);
  // Comes after each of those three, with its failure if it had one.
  void note_outcome(std::string_view failure);
  // Whether it is meant to stay at its version. Its ranks tell that to those who look.
  void set_pinned(bool is_pinned);
  [[nodiscard]] WorkerState state() const;

  [[nodiscard]] std::string name() const { return server_->name(); }
  [[nodiscard]] bool holds(const Manifest& version) const {
    return held_ && held_->checksum == version.checksum;
  }
  // Null unless it answers, holds a version, and is not paused by a follower.
  [[nodiscard]] ManifestPtr serves() const { return is_silent_ || owns_pause_ ? nullptr : held_; }
  [[nodiscard]] bool is_silent() const { return is_silent_; }
  // Whether it is left paused, because it may hold a mix of versions or a stale cache.
  [[nodiscard]] bool is_kept_paused() const { return owns_pause_ && !may_serve_; }

 private:
  void ask(const RankRequest& request, const Deadline& deadline);
  [[nodiscard]] bool all_hold(const Manifest& version) const;
  [[nodiscard]] bool is_mixed() const;
  void throw_any_error() const;

  void prepare(const WantedVersion& wanted, const Deadline& deadline);
  // Whether anybody has paused it, or has taken its memory.
  bool is_stopped(const Deadline& deadline);
  void pause(const std::optional<WantedVersion>& wanted, const Deadline& deadline);
  void load(const Manifest& version, const Deadline& deadline);
  void commit(const Manifest& version, const Deadline& deadline);
  void resume(const Deadline& deadline);
  void give_up_pause(const Deadline& deadline);
  void settle_after_failure(const std::string& failure, const Deadline& deadline);

  std::shared_ptr<EngineServer> server_;
  PausePlaces& places_;
  Warn warn_;
  std::vector<RankStatus> ranks_;  // Their last answers.
  ManifestPtr held_;
  bool is_silent_ = false;
  bool owns_pause_ = false;  // From before a pause is asked for, until it is known to be over.
  bool may_serve_ = true;    // False from the first write until the label.
  std::optional<Seconds> paused_at_;
  Seconds verified_at_{0};
  bool is_verifying_ = false;

  mutable std::mutex state_mutex_;  // Guards what follows.
  WorkerState own_;
  WorkerState of_ranks_;
  std::optional<Seconds> asked_at_;  // While an answer is awaited.
};

}  // namespace sparsesync
