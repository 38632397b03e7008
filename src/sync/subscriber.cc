#include "sparsesync/subscriber.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/fail.h"
#include "stream/await.h"
#include "stream/retry.h"
#include "sync/head_start.h"
#include "sync/prepared_update.h"

namespace sparsesync {
namespace {

// What the ranks must have in common.
std::string describe_search(const SyncOptions& call, bool commits,
                            const SubscriberOptions& options) {
  std::string text = commits ? "sync to " : "prepare ";
  text += call.version ? fmt::format("version {}", *call.version) : "the newest version";
  if (!options.only || !options.group) return text;
  Buffer names;
  for (const std::string& name : std::set(options.only->begin(), options.only->end()))
    put_sized(names, bytes_of(name));
  return fmt::format("{} with 'only', which must list every rank's tensors, as {}", text,
                     to_hex(hash64(names)));
}

}  // namespace

class Subscriber::Impl {
 public:
  Impl(std::shared_ptr<Store> store, std::shared_ptr<Target> weights, SubscriberOptions options)
      : live_(std::make_shared<LiveWeights>(store, std::move(weights), std::move(options))),
        courier_(std::move(store), options_.base, options_.cache_dir) {}

  std::shared_ptr<Update> obtain(const SyncOptions& options, bool commits);
  [[nodiscard]] std::optional<std::uint64_t> version() const { return live_->version(); }

 private:
  // What one call has found out so far.
  struct Search {
    std::optional<std::uint64_t> wanted;
    ManifestPtr head;
    bool has_verified = false;
    bool has_arrived = false;  // The version that was asked for exists.
    std::uint64_t next_version = 0;
    std::uint64_t bytes = 0;
    std::optional<HeadStart> head_start;
    std::uint64_t head_start_generation = 0;
  };

  ManifestPtr common_head(Work& work);
  StageOptions stage_options(bool is_retry, Work& work);
  void disprove_unless_common(Work& work);
  std::shared_ptr<PreparedUpdate> look(Search& search, bool is_retry, Work& work);
  std::shared_ptr<PreparedUpdate> look_patiently(Search& search, Seconds end, Work& work);
  void prepare_to_wait(Search& search, const Deadline& deadline);
  void wait(Search& search, Seconds longest, Work& work, const Deadline& patience);

  const std::shared_ptr<LiveWeights> live_;
  const SubscriberOptions& options_ = live_->options;
  const std::optional<Holding>& held_ = live_->held();
  Courier courier_;
};

// They differ after a call that timed out on some ranks only.
void Subscriber::Impl::disprove_unless_common(Work& work) {
  Buffer held;
  if (held_) put_fixed(held, held_->manifest->checksum);
  if (!work.team.agrees(std::move(held), work.deadline)) live_->disprove();
}

// The newest version that every rank can see.
ManifestPtr Subscriber::Impl::common_head(Work& work) {
  ManifestPtr head = courier_.reader().head(work.deadline);
  if (work.team.is_alone()) return head;
  Buffer mine;
  if (head) put_fixed(mine, std::array{head->stream, head->version});
  std::uint64_t version = kLastVersion;
  const std::vector<Buffer> heads = work.team.gather(std::move(mine), work.deadline);
  if (std::ranges::count(heads, Buffer()) > 0) return nullptr;
  for (const Buffer& other : heads) {
    WireReader reader(other, kRankMessage);
    if (reader.fixed<std::uint64_t>() != head->stream) {
      fail<StoreError>("the ranks see different streams at {}. Give them all the same store.",
                       quote(courier_.reader().store().name()));
    }
    version = std::min(version, reader.fixed<std::uint64_t>());
  }
  return courier_.reader().manifest(version, work.deadline);
}

StageOptions Subscriber::Impl::stage_options(bool is_retry, Work& work) {
  StageOptions options{.only = options_.only ? &*options_.only : nullptr,
                       .patch_bytes = options_.patch_bytes,
                       .believed = held_,
                       .on_disproved = [this] { live_->disprove(); },
                       .is_retry = is_retry,
                       .share = share_of(work.team)};
  if (!live_->mirror) return options;
  // A group's digest checks what its ranks read, so they verify the mirror only after that failed.
  const auto trust = is_retry || live_->engine ? Puller::Trust::kNone : Puller::Trust::kClaim;
  options.with_copy = [this, trust, &work](const ManifestPtr& version,
                                           const StageOptions::VisitCopy& visit) {
    courier_.reader().count_download(live_->mirror->visit(*version, trust, work.deadline, visit));
  };
  return options;
}

std::shared_ptr<PreparedUpdate> Subscriber::Impl::look(Search& search, bool is_retry, Work& work) {
  const BusMeter meter;
  StreamReader& reader = courier_.reader();
  disprove_unless_common(work);
  const ManifestPtr head = common_head(work);
  search.has_arrived = false;
  search.head = head;
  search.next_version = search.wanted.value_or(head ? head->version + 1 : 0);
  StageOptions how = stage_options(is_retry, work);
  if (!head || search.wanted > head->version) {
    if (!search.has_verified) {
      live_->engine ? live_->engine->check_holding(how, work)
                    : check_holding(*live_->weights, how, work);
    }
    search.has_verified = true;
    return nullptr;
  }
  const ManifestPtr target = reader.manifest(search.wanted.value_or(head->version), work.deadline);
  const auto is_held = [&] { return held_ && held_->manifest->checksum == target->checksum; };
  search.has_arrived = search.wanted.has_value();
  if (is_held() && search.has_verified) return nullptr;

  if (search.head_start) {
    Preview* preview = search.head_start->settle(work.deadline);
    if (!is_retry && search.head_start_generation == live_->generation) how.preview = preview;
  }
  StagedVersion staged = live_->engine
                             ? live_->engine->stage(courier_, target, how, work)
                             : stage_version(courier_, target, *live_->weights, how, work);
  search.head_start.reset();
  if (work.team.any(is_held() && !staged.changed_tensors.empty(), work.deadline)) live_->disprove();
  if (!held_) {
    // Nothing shows that an earlier update saw the weights that this one has.
    const bool is_first = live_->generation++ == 0;
    if (is_first && staged.live && staged.live->manifest->version < target->version) {
      live_->hold(std::move(staged.live));
    }
  }
  disprove_unless_common(work);
  const bool undoable = !work.team.any(!staged.staged->is_undoable() || staged.load, work.deadline);
  courier_.finish(target->version);
  search.has_verified = true;
  if (is_held()) return nullptr;
  return std::make_shared<PreparedUpdate>(
      live_, std::move(staged), reader.downloaded_bytes() - search.bytes, undoable, meter.use());
}

std::shared_ptr<PreparedUpdate> Subscriber::Impl::look_patiently(Search& search, Seconds end,
                                                                 Work& work) {
  std::shared_ptr<PreparedUpdate> update;
  std::exception_ptr final_failure;
  with_retries(work.deadline, end, [&](bool is_retry) {
    try {
      work.team.together(work.deadline, [&] { update = look(search, is_retry, work); });
    } catch (...) {
      if (!work.team.is_broken()) throw;
      final_failure = std::current_exception();
    }
  });
  if (final_failure) std::rethrow_exception(final_failure);
  return update;
}

// Only a worker in step can use the next buckets, and one with a subset needs few of them.
// An engine's may be for its mirror.
void Subscriber::Impl::prepare_to_wait(Search& search, const Deadline& deadline) {
  const bool is_in_step =
      held_ && search.head && held_->manifest->checksum == search.head->checksum &&
      search.next_version == search.head->version + 1 && !options_.only && !live_->engine;
  if (!is_in_step || search.head_start_generation != live_->generation) search.head_start.reset();
  if (is_in_step && !search.head_start) search.head_start.emplace(courier_, *held_, deadline);
  search.head_start_generation = live_->generation;
}

void Subscriber::Impl::wait(Search& search, Seconds longest, Work& work, const Deadline& patience) {
  if (!search.head_start) {
    return await_version(courier_.reader().store(), search.next_version, longest, patience);
  }
  const auto enter = [&] {
    auto turn = std::make_unique<Turnstile::Turn>(live_->turnstile, work.deadline);
    if (search.head_start_generation != live_->generation) turn.reset();
    return turn;
  };
  search.head_start->await(longest, *live_->weights, {.patch_bytes = options_.patch_bytes}, enter,
                           work, patience);
}

std::shared_ptr<Update> Subscriber::Impl::obtain(const SyncOptions& options, bool commits) {
  if (!(options.wait >= Seconds(0))) fail<std::invalid_argument>("wait must be zero or more");
  Work work = live_->make_work(options_.threads, options.call);
  const bool is_alone = work.team.is_alone();
  const bool insists = options.version && options.wait == Seconds(0);
  const Deadline patience = insists ? work.deadline.for_waiting() : work.deadline;
  const Seconds end = options_.runtime->now() + options.wait;
  Search search{options.version};
  // A lone rank lets other threads in while it waits. In a group, that would mix their exchanges.
  std::optional<Turnstile::Turn> turn(std::in_place, live_->turnstile, work.deadline);
  work.team.meet(describe_search(options, commits, options_), work.deadline);
  std::shared_ptr<PreparedUpdate> update;
  const auto search_until_done = [&] {
    while (true) {
      search.bytes = courier_.reader().downloaded_bytes();
      update = look_patiently(search, end, work);
      if (update || search.has_arrived) return;
      if (work.team.any(!insists && options_.runtime->now() >= end, work.deadline)) return;
      if (is_alone) prepare_to_wait(search, work.deadline);
      if (is_alone) turn.reset();
      wait(search, insists ? patience.remaining() : end - options_.runtime->now(), work, patience);
      if (is_alone) turn.emplace(live_->turnstile, work.deadline);
    }
  };
  try {
    work.team.together(work.deadline, search_until_done);
  } catch (...) {
    // Without the turn, another thread may be using the weights. It will let go of them.
    if (turn) live_->weights->note_no_update();
    throw;
  }
  if (!update) live_->weights->note_no_update();
  if (update && commits) update->commit_in_turn(options.call, work);
  return update;
}

Subscriber::Subscriber(std::shared_ptr<Store> store, std::shared_ptr<Target> weights,
                       SubscriberOptions options)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(weights), std::move(options))) {}

std::shared_ptr<Update> Subscriber::prepare(const SyncOptions& options) {
  return impl_->obtain(options, false);
}

std::shared_ptr<Update> Subscriber::sync(const SyncOptions& options) {
  return impl_->obtain(options, true);
}

std::optional<std::uint64_t> Subscriber::version() const {
  return impl_->version();
}

}  // namespace sparsesync
