#include "follow/driver.h"

#include <algorithm>

#include "base/fail.h"
#include "base/scope_exit.h"
#include "base/waiting.h"

namespace sparsesync {
namespace {

constexpr Seconds kLongestPoll{0.2};
constexpr Seconds kTimeToLoad{600};
// The follower waits for longer, but an operator is told.
constexpr Seconds kLongestHealthyAnswer{3};

// For a step after a failure, which is the one to report. The next check repeats the step.
template <typename Step>
void try_only(Step step) {
  try {
    step();
  } catch (const Error&) {
    return;
  }
}

}  // namespace

void Driver::check(const Deadline& deadline) {
  is_silent_ = true;
  ask({.stride = state().stride}, deadline);
  const auto has_mark = [](const RankStatus& rank) { return rank.has_follower_pause == true; };
  const bool can_mark = ranks_[0].has_follower_pause.has_value();
  const bool is_astray = is_mixed() || std::ranges::any_of(ranks_, &RankStatus::is_updating);
  const bool is_marked =
      can_mark ? std::ranges::any_of(ranks_, has_mark) : owns_pause_ || is_astray;
  // Nothing shows how far an earlier follower got.
  if (is_astray || (is_marked && !owns_pause_)) may_serve_ = false;
  owns_pause_ = is_marked;
  if (held_ && !(may_serve_ && all_hold(*held_))) {
    held_.reset();
    try_only([&] { server_->label(kUnverifiedLabel, deadline); });
  }
  if (owns_pause_ && !server_->is_paused(deadline)) give_up_pause(deadline);
  if (owns_pause_ && may_serve_) resume(deadline);
  is_silent_ = false;
}

Switched Driver::update(const ManifestPtr& version, const Deadline& deadline) {
  const WantedVersion wanted{version->version, version->digest};
  const Deadline patience = deadline.for_waiting();
  // A pause is seen through, or a follower that is stopped would leave the server paused.
  const auto unstoppable = [&](Seconds least) {
    return deadline.afterwards(std::max(deadline.for_waiting().remaining(), least));
  };
  if (is_mixed() && !is_stopped(patience)) pause(std::nullopt, unstoppable(Seconds(1)));
  prepare(wanted, patience);

  bool has_place = false;
  const ScopeExit leaves([&] { places_.release(has_place ? 1 : 0); });
  try {
    while (!owns_pause_ && !has_place) {
      has_place = places_.try_acquire_for(kDeadlineInterval);
      patience.check("waiting for other servers to be resumed");
    }
    const bool was_stopped = is_stopped(patience) && !owns_pause_;
    const Seconds start = deadline.runtime().now();
    if (!was_stopped) {
      paused_at_ = start;
      pause(wanted, unstoppable(Seconds(1)));
    }
    load(*version, unstoppable(kTimeToLoad));
    held_ = version;
    if (owns_pause_) resume(deadline.afterwards(kTimeForShortCall));
    verified_at_ = deadline.runtime().now();
    is_verifying_ = false;
    const std::lock_guard lock(state_mutex_);
    own_.pause_seconds = (verified_at_ - start).count();
    ++own_.updates;
    return {version, verified_at_ - start, was_stopped};
  } catch (const std::exception& error) {
    settle_after_failure(error.what(), deadline.afterwards(kTimeForShortCall));
    throw;
  }
}

void Driver::verify(std::optional<Seconds> interval, const Deadline& deadline) {
  const auto cannot = [](const RankStatus& rank) { return !rank.state || rank.lacks_memory; };
  if (!serves() || std::ranges::any_of(ranks_, cannot)) return;
  const Seconds cost(
      std::ranges::max(ranks_, {}, &RankStatus::idle_verify_seconds).idle_verify_seconds);
  const Seconds now = deadline.runtime().now();
  if (!is_verifying_ && now - verified_at_ < time_between_verifications(interval, cost)) return;
  ask({.wanted = WantedVersion{held_->version, held_->digest}, .prepares_again = !is_verifying_},
      deadline);
  const auto has_failed = [](const RankStatus& rank) { return !rank.error.empty(); };
  const auto is_done = [&](const RankStatus& rank) { return rank.prepared == held_->digest; };
  is_verifying_ = std::ranges::none_of(ranks_, has_failed) && !std::ranges::all_of(ranks_, is_done);
  verified_at_ = now;
}

void Driver::set_pinned(bool is_pinned) {
  const std::lock_guard lock(state_mutex_);
  own_.stride = is_pinned ? 0 : 1;
}

void Driver::note_outcome(std::string_view failure) {
  const std::lock_guard lock(state_mutex_);
  own_.is_answering = !is_silent_;
  own_.is_paused = owns_pause_;
  own_.version = held_ ? std::optional(held_->version) : std::nullopt;
  own_.digest = held_ ? held_->digest : "";
  if (!failure.empty()) own_.note_error(failure);
}

WorkerState Driver::state() const {
  const std::lock_guard lock(state_mutex_);
  WorkerState state = own_;
  if (asked_at_ && system_runtime()->now() - *asked_at_ > kLongestHealthyAnswer)
    state.is_answering = false;
  state.verified_time = of_ranks_.verified_time;
  state.problem = of_ranks_.problem;
  state.kind = of_ranks_.kind;
  state.fetch_seconds = of_ranks_.fetch_seconds;
  state.verify_seconds = of_ranks_.verify_seconds;
  state.repairs = of_ranks_.repairs;
  state.bytes = of_ranks_.bytes;
  state.take_error_if_later(of_ranks_);
  return state;
}

void Driver::ask(const RankRequest& request, const Deadline& deadline) {
  const auto set_asked_at = [&](std::optional<Seconds> time) {
    const std::lock_guard lock(state_mutex_);
    asked_at_ = time;
  };
  set_asked_at(system_runtime()->now());
  const ScopeExit ends_wait([&] { set_asked_at(std::nullopt); });
  std::vector<RankStatus> ranks;
  for (const std::string& answer : server_->ask_ranks(to_text(request), deadline))
    ranks.push_back(parse_rank_status(answer));
  if (ranks.empty()) fail<StoreError>("it answered for no rank. Is it of another engine?");
  ranks_ = std::move(ranks);
  {
    const std::lock_guard lock(state_mutex_);
    of_ranks_ = state_of(ranks_);
  }
  // The ranks of a server mostly have the same thing to say.
  const auto warned = std::ranges::find_if(ranks_, [](auto& one) { return !one.warning.empty(); });
  if (warned != ranks_.end()) warn_(printable(warned->warning));
}

bool Driver::all_hold(const Manifest& version) const {
  return std::ranges::all_of(ranks_, [&](const auto& one) { return one.holds == version.digest; });
}

bool Driver::is_mixed() const {
  return std::ranges::any_of(
      ranks_, [&](const RankStatus& one) { return one.is_torn || one.holds != ranks_[0].holds; });
}

void Driver::throw_any_error() const {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].error.empty()) continue;
    // Only these end a follower, which tries any other failure again.
    const ErrorKind kind = ranks_[rank].error_kind;
    const bool is_final = kind == ErrorKind::kMismatch || kind == ErrorKind::kUnsupported;
    std::rethrow_exception(
        make_error(is_final ? kind : ErrorKind::kStore,
                   fmt::format("on rank {}, {}", rank, printable(ranks_[rank].error))));
  }
}

void Driver::prepare(const WantedVersion& wanted, const Deadline& deadline) {
  const auto is_prepared = [&](const RankStatus& rank) { return rank.prepared == wanted.digest; };
  for (Seconds poll{0.005};; poll = std::min(poll * 1.5, kLongestPoll)) {
    ask({wanted}, deadline);
    if (std::ranges::all_of(ranks_, is_prepared)) return;
    throw_any_error();
    deadline.sleep(poll, "waiting for it to prepare the update");
  }
}

bool Driver::is_stopped(const Deadline& deadline) {
  return server_->is_paused(deadline) || std::ranges::any_of(ranks_, &RankStatus::lacks_memory);
}

// The mark comes first, so that a later follower finds it on every server that this one has paused.
void Driver::pause(const std::optional<WantedVersion>& wanted, const Deadline& deadline) {
  owns_pause_ = true;
  if (ranks_[0].has_follower_pause) ask({.wanted = wanted, .has_follower_pause = true}, deadline);
  server_->pause(deadline);
}

void Driver::load(const Manifest& version, const Deadline& deadline) {
  commit(version, deadline);
  server_->clear_caches(deadline);
  server_->label(std::to_string(version.version), deadline);
  may_serve_ = true;
}

void Driver::commit(const Manifest& version, const Deadline& deadline) {
  const std::vector<RankStatus> before = ranks_;
  const bool was_sound = std::exchange(may_serve_, false);
  std::exception_ptr failure;
  try {
    server_->commit(to_text({WantedVersion{version.version, version.digest}, true}), deadline);
  } catch (const StoreError&) {
    failure = std::current_exception();
  }
  ask({}, deadline);
  if (!failure && all_hold(version)) return;
  const auto is_untouched = [](const RankStatus& then, const RankStatus& now) {
    return !now.is_torn && !now.is_updating && !now.has_replicas && now.commits == then.commits;
  };
  may_serve_ = was_sound && std::ranges::equal(before, ranks_, is_untouched);
  if (failure) std::rethrow_exception(failure);
  throw_any_error();
  fail<StoreError>("not every rank took the version. Does another follower drive it?");
}

void Driver::resume(const Deadline& deadline) {
  if (std::ranges::any_of(ranks_, &RankStatus::lacks_memory)) return;
  server_->resume(deadline);
  give_up_pause(deadline);
}

void Driver::give_up_pause(const Deadline& deadline) {
  RankRequest request{.has_follower_pause = false};
  if (const std::optional<Seconds> start = std::exchange(paused_at_, std::nullopt))
    request.pause_seconds = (deadline.runtime().now() - *start).count();
  if (ranks_[0].has_follower_pause) ask(request, deadline);
  owns_pause_ = false;
}

void Driver::settle_after_failure(const std::string& failure, const Deadline& deadline) {
  // A request that names no version lets a rank give up what it holds for the commit.
  try_only([&] { ask({.failure = failure}, deadline); });
  if (may_serve_) {
    if (owns_pause_) try_only([&] { resume(deadline); });
    return;
  }
  held_.reset();
  try_only([&] { server_->label(kUnverifiedLabel, deadline); });
}

}  // namespace sparsesync
