#include "sparsesync/subscriber.h"

#include <mutex>

#include "base/fail.h"
#include "base/waiting.h"
#include "stream/await.h"
#include "stream/retry.h"
#include "sync/head_start.h"
#include "sync/host_mirror.h"

namespace sparsesync {

class Subscriber::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<Store> store, std::shared_ptr<Target> weights, SubscriberOptions options)
      : options_(std::move(options)),
        weights_(std::move(weights)),
        courier_(store, options_.base, options_.cache_dir) {
    require_thread_count(options_.threads);
    if (!weights_) fail<std::invalid_argument>("the weights are null");
    if (options_.only && options_.only->empty()) {
      fail<std::invalid_argument>("'only' is empty. Leave it out to follow every tensor");
    }
    if (!Team(options_.group).is_alone() && options_.cache_dir)
      mirror_.emplace(std::move(store), options_);
  }

  std::shared_ptr<Update> obtain(const SyncOptions& options, bool commits);

  [[nodiscard]] std::optional<std::uint64_t> version() const {
    const std::lock_guard lock(version_mutex_);
    return version_;
  }

 private:
  class PreparedUpdate;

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

  [[nodiscard]] Work make_work(const CallOptions& call) const {
    return {options_.threads, Deadline(call, options_.runtime), options_.group};
  }
  ManifestPtr common_head(Work& work);
  StageOptions stage_options(bool is_retry, Work& work);
  void disprove();
  void disprove_unless_common(Work& work);
  std::shared_ptr<PreparedUpdate> look(Search& search, bool is_retry, Work& work);
  void prepare_to_wait(Search& search, const Deadline& deadline);
  void wait(Search& search, Seconds longest, Work& work, const Deadline& patience);

  void hold(std::optional<Holding> holding) {
    held_ = std::move(holding);
    const std::lock_guard lock(version_mutex_);
    version_ = held_ ? std::optional(held_->manifest->version) : std::nullopt;
  }

  const SubscriberOptions options_;
  const std::shared_ptr<Target> weights_;
  Turnstile turnstile_;
  Courier courier_;
  std::optional<HostMirror> mirror_;
  std::optional<Holding> held_;
  std::uint64_t generation_ = 0;  // An update is valid only in the generation that prepared it.
  mutable std::mutex version_mutex_;
  std::optional<std::uint64_t> version_;
};

class Subscriber::Impl::PreparedUpdate final : public Update {
 public:
  PreparedUpdate(std::shared_ptr<Impl> owner, StagedVersion staged, std::uint64_t bytes,
                 bool undoable)
      : owner_(std::move(owner)),
        staged_(std::move(staged.staged)),
        before_(owner_->held_),
        after_(std::move(staged.result)),
        generation_(owner_->generation_),
        info_{after_.manifest->version,
              after_.manifest->digest,
              after_.manifest->metadata,
              std::move(staged.changed_tensors),
              bytes,
              undoable},
        reads_mirror_(staged.reads_copy && !staged_->is_undoable()) {}

  [[nodiscard]] const UpdateInfo& info() const override { return info_; }

  void commit(const CallOptions& call) override {
    Work work(1, Deadline(call, owner_->options_.runtime), owner_->options_.group);
    const Turnstile::Turn turn(owner_->turnstile_, work.deadline);
    work.team.meet(fmt::format("commit version {}", info_.version), work.deadline);
    commit_in_turn(call, work);
  }

  void undo(const CallOptions& call) override {
    Work work(1, Deadline(call, owner_->options_.runtime), owner_->options_.group);
    const Turnstile::Turn turn(owner_->turnstile_, work.deadline);
    work.team.meet(fmt::format("undo version {}", info_.version), work.deadline);
    work.team.together(work.deadline, [&] {
      require_newest("undo");
      if (!is_committed_ || info_.undoable) return;
      fail<UnsupportedError>("version {} changed too much to undo. Sync to the version before it.",
                             info_.version);
    });
    if (is_committed_) write(Direction::kBackward, call, work);
  }

  void commit_in_turn(const CallOptions& call, Work& work) {
    bool has_voted = false;
    const auto vote = [&](const std::function<void()>& check) {
      has_voted = true;
      work.team.together(work.deadline, check);
    };
    const auto commit = [&] {
      vote([&] { require_newest("commit"); });
      if (!is_committed_) write(Direction::kForward, call, work);
    };
    if (!reads_mirror_ || is_committed_) return commit();
    try {
      owner_->mirror_->hold_at(*after_.manifest, commit);
    } catch (...) {
      if (!has_voted) vote([] { throw; });
      throw;
    }
  }

 private:
  void require_newest(std::string_view verb) const {
    if (generation_ == owner_->generation_) return;
    fail<ConflictError>("cannot {} version {}: the weights have moved on since. {}", verb,
                        info_.version,
                        is_committed_ ? "Sync to the version that you want." : "Prepare again.");
  }

  // If it fails on any rank, the others take theirs back where they can, and none has a version.
  void write(Direction direction, const CallOptions& call, Work& work) {
    const bool is_forward = direction == Direction::kForward;
    const int threads = owner_->options_.threads;
    ++owner_->generation_;
    owner_->hold(std::nullopt);
    std::exception_ptr failure;
    try {
      is_forward ? staged_->commit(threads) : staged_->undo(threads);
    } catch (...) {
      failure = std::current_exception();
    }
    try {
      // The clock starts again, because a write never stops for it.
      work.team.together(Deadline({call.timeout}, owner_->options_.runtime), [&] {
        if (failure) std::rethrow_exception(failure);
      });
    } catch (...) {
      if (!failure && is_forward && staged_->is_undoable()) staged_->undo(threads);
      throw;
    }
    owner_->hold(is_forward ? after_ : before_);
    generation_ = owner_->generation_;
    is_committed_ = is_forward;
  }

  std::shared_ptr<Impl> owner_;
  std::unique_ptr<Staged> staged_;
  std::optional<Holding> before_;
  Holding after_;
  std::uint64_t generation_;
  UpdateInfo info_;
  bool reads_mirror_;  // Again, as it commits.
  bool is_committed_ = false;
};

// An update that was prepared earlier saw other weights.
void Subscriber::Impl::disprove() {
  ++generation_;
  hold(std::nullopt);
}

// They differ after a call that timed out on some ranks only.
void Subscriber::Impl::disprove_unless_common(Work& work) {
  Buffer held;
  if (held_) put_fixed(held, held_->manifest->checksum);
  if (!work.team.agrees(std::move(held), work.deadline)) disprove();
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
                       .on_disproved = [this] { disprove(); },
                       .is_retry = is_retry,
                       .share = share_of(work.team)};
  if (!mirror_) return options;
  options.with_copy = [this, is_retry, &work](const ManifestPtr& version,
                                              const StageOptions::VisitCopy& visit) {
    courier_.reader().count_download(mirror_->visit(*version, is_retry, work.deadline, visit));
  };
  return options;
}

std::shared_ptr<Subscriber::Impl::PreparedUpdate> Subscriber::Impl::look(Search& search,
                                                                         bool is_retry,
                                                                         Work& work) {
  StreamReader& reader = courier_.reader();
  disprove_unless_common(work);
  const ManifestPtr head = common_head(work);
  search.has_arrived = false;
  search.head = head;
  search.next_version = search.wanted.value_or(head ? head->version + 1 : 0);
  StageOptions how = stage_options(is_retry, work);
  if (!head || search.wanted > head->version) {
    if (!search.has_verified) check_holding(*weights_, how, work);
    search.has_verified = true;
    return nullptr;
  }
  const ManifestPtr target = reader.manifest(search.wanted.value_or(head->version), work.deadline);
  const auto is_held = [&] { return held_ && held_->manifest->checksum == target->checksum; };
  search.has_arrived = search.wanted.has_value();
  if (is_held() && search.has_verified) return nullptr;

  if (search.head_start) {
    Preview* preview = search.head_start->settle(work.deadline);
    if (!is_retry && search.head_start_generation == generation_) how.preview = preview;
  }
  StagedVersion staged = stage_version(courier_, target, *weights_, how, work);
  search.head_start.reset();
  if (work.team.any(is_held() && !staged.changed_tensors.empty(), work.deadline)) disprove();
  if (!held_) {
    // Nothing shows that an earlier update saw the weights that this one has.
    const bool is_first = generation_++ == 0;
    if (is_first && staged.live && staged.live->manifest->version < target->version) {
      hold(std::move(staged.live));
    }
  }
  disprove_unless_common(work);
  const bool undoable = !work.team.any(!staged.staged->is_undoable(), work.deadline);
  courier_.finish(target->version);
  search.has_verified = true;
  if (is_held()) return nullptr;
  return std::make_shared<PreparedUpdate>(shared_from_this(), std::move(staged),
                                          reader.downloaded_bytes() - search.bytes, undoable);
}

// Only a worker in step can use the next buckets, and one with a subset needs few of them.
void Subscriber::Impl::prepare_to_wait(Search& search, const Deadline& deadline) {
  const bool is_in_step = held_ && search.head &&
                          held_->manifest->checksum == search.head->checksum &&
                          search.next_version == search.head->version + 1 && !options_.only;
  if (!is_in_step || search.head_start_generation != generation_) search.head_start.reset();
  if (is_in_step && !search.head_start) search.head_start.emplace(courier_, *held_, deadline);
  search.head_start_generation = generation_;
}

void Subscriber::Impl::wait(Search& search, Seconds longest, Work& work, const Deadline& patience) {
  if (!search.head_start) {
    return await_version(courier_.reader().store(), search.next_version, longest, patience);
  }
  const auto enter = [&] {
    auto turn = std::make_unique<Turnstile::Turn>(turnstile_, work.deadline);
    if (search.head_start_generation != generation_) turn.reset();
    return turn;
  };
  search.head_start->await(longest, *weights_, {.patch_bytes = options_.patch_bytes}, enter, work,
                           patience);
}

std::shared_ptr<Update> Subscriber::Impl::obtain(const SyncOptions& options, bool commits) {
  if (!(options.wait >= Seconds(0))) fail<std::invalid_argument>("wait must be zero or more");
  Work work = make_work(options.call);
  const bool is_alone = work.team.is_alone();
  const bool insists = options.version && options.wait == Seconds(0);
  const Deadline patience = insists ? work.deadline.for_waiting() : work.deadline;
  const Seconds end = options_.runtime->now() + options.wait;
  Search search{options.version};
  // A lone rank lets other threads in while it waits. In a group, that would mix their exchanges.
  std::optional<Turnstile::Turn> turn(std::in_place, turnstile_, work.deadline);
  work.team.meet(fmt::format("{} version {}", commits ? "sync to" : "prepare",
                             options.version ? std::to_string(*options.version) : "'newest'"),
                 work.deadline);
  std::shared_ptr<PreparedUpdate> update;
  const auto look_together = [&](bool is_retry) {
    work.team.together(work.deadline, [&] { update = look(search, is_retry, work); });
  };
  work.team.together(work.deadline, [&] {
    while (true) {
      search.bytes = courier_.reader().downloaded_bytes();
      with_retries(work.deadline, end, look_together);
      if (update || search.has_arrived) return;
      if (work.team.any(!insists && options_.runtime->now() >= end, work.deadline)) return;
      if (is_alone) prepare_to_wait(search, work.deadline);
      if (is_alone) turn.reset();
      wait(search, insists ? patience.remaining() : end - options_.runtime->now(), work, patience);
      if (is_alone) turn.emplace(turnstile_, work.deadline);
    }
  });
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
