#include "follow/rank.h"

#include <thread>
#include <utility>

#include "base/fail.h"
#include "base/threads.h"

namespace sparsesync {
namespace {

constexpr Seconds kTimeForStoreToCatchUp{30};
// Not zero, with which a subscriber insists on the version.
constexpr Seconds kTimeForStoreWhenVerifying{0.1};

// Null if the weights are the version already, whose digest is then `held`.
std::shared_ptr<Update> prepare_wanted(Subscriber& subscriber, const WantedVersion& wanted,
                                       const std::string& held, const std::stop_token& stop) {
  const bool only_verifies = wanted.digest == held && subscriber.version();
  const Seconds longest = only_verifies ? kTimeForStoreWhenVerifying : kTimeForStoreToCatchUp;
  const Seconds wait = wanted.version ? longest : Seconds(0);
  std::shared_ptr<Update> update = subscriber.prepare({wanted.version, wait, {.stop = stop}});
  const std::string which = wanted.version ? fmt::format("version {}", *wanted.version) : "version";
  const std::optional<std::uint64_t> version = subscriber.version();
  if (!update && (!version || (wanted.version && wanted.version != version))) {
    fail<NotFoundError>("the server's store has no {}. Check its configuration.", which);
  }
  if (wanted.digest && *wanted.digest != (update ? update->info().digest : held)) {
    fail<MismatchError>(
        "{} in the server's store is not the follower's. Give both the same stream.", which);
  }
  return update;
}

}  // namespace

RankFailure describe_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return {kind_of(error).value_or(ErrorKind::kStore), error.what()};
  }
}

std::string Rank::answer(const std::string& request) {
  const RankRequest asked = parse_rank_request(request);
  if (asked.only_looks) return status_text();
  if (asked.pause_seconds) state_.pause_seconds = asked.pause_seconds;
  if (asked.failure) state_.note_error(*asked.failure);
  state_.stride = asked.stride.value_or(state_.stride);
  if (asked.prepares_again) job_.stop.request_stop();
  if (asked.has_follower_pause) status_.has_follower_pause = asked.has_follower_pause;
  status_.is_updating = asked.is_updating.value_or(status_.is_updating);
  status_.prepared.clear();
  try {
    if (asked.wanted && asked.commits) {
      commit(*asked.wanted);
    } else if (asked.wanted && is_prepared(*asked.wanted)) {
      status_.prepared = asked.wanted->digest.value_or("");
    }
  } catch (const std::exception&) {
    const RankFailure failure = hooks_.describe(std::current_exception());
    status_.error = failure.message.empty() ? name_of(failure.kind) : failure.message;
    status_.error_kind = failure.kind;
    state_.note_error(status_.error);
    const bool was_verifying = asked.wanted && asked.wanted->digest == state_.digest;
    if (was_verifying && memory_ == EngineMemory::kAll) state_.problem = kCannotVerify;
    job_ = {};
  }
  std::string text = status_text();
  if (!asked.commits && !asked.is_updating) {
    status_.error.clear();
    status_.warning.clear();
  }
  return text;
}

std::string Rank::status_text() {
  const bool holds = subscriber_ && subscriber_->version();
  status_.holds = holds ? state_.digest : "";
  status_.lacks_memory = memory_ != EngineMemory::kAll;
  WorkerState& state = status_.state.emplace(state_);
  if (!holds) state.version.reset();
  return to_text(status_);
}

void Rank::set_memory(EngineMemory memory) {
  // Reading memory that is unmapped would end the process.
  if (memory == EngineMemory::kNoWeights) cancel();
  memory_ = memory;
}

void Rank::forget_weights() {
  cancel();
  subscriber_.reset();
}

void Rank::start(const WantedVersion& wanted) {
  cancel();
  if (memory_ == EngineMemory::kNoWeights) {
    fail<StoreError>("the engine is asleep, and has no weights to update. Wake it up.");
  }
  if (!subscriber_) subscriber_ = hooks_.subscribe();
  const std::stop_source stop;
  std::packaged_task task([enter = hooks_.enter_thread, subscriber = subscriber_, wanted,
                           held = state_.digest, token = stop.get_token()]() mutable {
    // The weights must not be let go of after the outcome is known.
    const std::shared_ptr<Subscriber> own = std::move(subscriber);
    enter();
    const std::shared_ptr<Runtime> clock = system_runtime();
    const Seconds start = clock->now();
    std::shared_ptr<Update> update = prepare_wanted(*own, wanted, held, token);
    return Outcome{std::move(update), clock->now() - start, clock->wall_time().count()};
  });
  Job job{wanted, stop, task.get_future()};
  start_thread(std::move(task)).detach();
  job_ = std::move(job);
}

bool Rank::is_prepared(const WantedVersion& wanted) {
  const auto is_done = [&] {
    return job_.outcome.wait_for(Seconds(0)) == std::future_status::ready;
  };
  if (job_.outcome.valid() && job_.wanted != wanted) job_.stop.request_stop();
  if (!job_.outcome.valid() || (job_.stop.stop_requested() && is_done())) start(wanted);
  if (job_.stop.stop_requested() || !is_done()) return false;
  const Outcome& outcome = job_.outcome.get();
  if (!outcome.update) {
    status_.idle_verify_seconds = outcome.duration.count();
    state_.note_verified(outcome.end_time);
  }
  return true;
}

void Rank::commit(const WantedVersion& wanted) {
  status_.error.clear();
  if (job_.outcome.valid() && job_.wanted == wanted && !job_.stop.stop_requested()) {
    try {
      return write_prepared();
    } catch (const std::exception&) {
      // Only if the weights or the mirror have changed since it was prepared can a second try help.
      const RankFailure failure = hooks_.describe(std::current_exception());
      const bool is_stale =
          failure.kind == ErrorKind::kConflict || failure.kind == ErrorKind::kMismatch;
      if (!is_stale || failure.is_refusal) throw;
    }
  }
  start(wanted);
  write_prepared();
}

void Rank::write_prepared() {
  const std::shared_ptr<Update> update = std::exchange(job_, {}).outcome.get().update;
  if (!update) return;
  const bool was_torn = std::exchange(status_.is_torn, true);
  try {
    update->commit();
  } catch (const std::exception&) {
    const RankFailure failure = hooks_.describe(std::current_exception());
    if (failure.is_refusal || failure.kind == ErrorKind::kConflict) status_.is_torn = was_torn;
    throw;
  }
  state_.note_update(update->info());
  status_.is_torn = false;
  ++status_.commits;
  if (!update->info().warning.empty()) status_.warning = update->info().warning;
  if (update->info().kind == UpdateKind::kRepair) status_.warning = describe_repair(update->info());
}

void Rank::cancel() {
  job_.stop.request_stop();
  if (job_.outcome.valid()) job_.outcome.wait();
  job_ = {};
}

}  // namespace sparsesync
