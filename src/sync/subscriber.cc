#include "sparsesync/subscriber.h"

#include <mutex>

#include "base/fail.h"
#include "base/waiting.h"
#include "stream/await.h"
#include "stream/retry.h"
#include "sync/head_start.h"

namespace sparsesync {

class Subscriber::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<Store> store, std::shared_ptr<Target> weights, SubscriberOptions options)
      : options_(std::move(options)),
        weights_(std::move(weights)),
        courier_(std::move(store), options_.base, options_.cache_dir) {
    require_thread_count(options_.threads);
    if (!weights_) fail<std::invalid_argument>("the weights are null");
    if (options_.only && options_.only->empty()) {
      fail<std::invalid_argument>("'only' is empty. Leave it out to follow every tensor");
    }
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
  std::optional<Holding> held_;
  std::uint64_t generation_ = 0;  // An update is valid only in the generation that prepared it.
  mutable std::mutex version_mutex_;
  std::optional<std::uint64_t> version_;
};

class Subscriber::Impl::PreparedUpdate final : public Update {
 public:
  PreparedUpdate(std::shared_ptr<Impl> owner, StagedVersion staged, std::uint64_t bytes)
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
              staged_->is_undoable()} {}

  [[nodiscard]] const UpdateInfo& info() const override { return info_; }

  void commit(const CallOptions& call) override {
    const Turnstile::Turn turn(owner_->turnstile_, Deadline(call, owner_->options_.runtime));
    commit_in_turn();
  }

  void undo(const CallOptions& call) override {
    const Turnstile::Turn turn(owner_->turnstile_, Deadline(call, owner_->options_.runtime));
    require_newest("undo");
    if (!is_committed_) return;
    if (!info_.undoable) {
      fail<UnsupportedError>("version {} changed too much to undo. Sync to the version before it.",
                             info_.version);
    }
    write(&Staged::undo, before_);
  }

  void commit_in_turn() {
    require_newest("commit");
    if (!is_committed_) write(&Staged::commit, after_);
  }

 private:
  void require_newest(std::string_view verb) const {
    if (generation_ == owner_->generation_) return;
    fail<ConflictError>("cannot {} version {}: the weights have moved on since. {}", verb,
                        info_.version,
                        is_committed_ ? "Sync to the version that you want." : "Prepare again.");
  }

  void write(void (Staged::*action)(int), const std::optional<Holding>& result) {
    ++owner_->generation_;
    owner_->hold(std::nullopt);
    (staged_.get()->*action)(owner_->options_.threads);
    owner_->hold(result);
    generation_ = owner_->generation_;
    is_committed_ = !is_committed_;
  }

  std::shared_ptr<Impl> owner_;
  std::unique_ptr<Staged> staged_;
  std::optional<Holding> before_;
  Holding after_;
  std::uint64_t generation_;
  UpdateInfo info_;
  bool is_committed_ = false;
};

std::shared_ptr<Subscriber::Impl::PreparedUpdate> Subscriber::Impl::look(Search& search,
                                                                         bool is_retry,
                                                                         Work& work) {
  StreamReader& reader = courier_.reader();
  const ManifestPtr head = reader.head(work.deadline);
  search.has_arrived = false;
  search.head = head;
  search.next_version = search.wanted.value_or(head ? head->version + 1 : 0);
  // An update that was prepared earlier saw other weights.
  const auto disprove = [&] {
    ++generation_;
    hold(std::nullopt);
  };
  StageOptions stage_options{options_.only ? &*options_.only : nullptr, options_.patch_bytes, held_,
                             disprove, is_retry};
  if (!head || search.wanted > head->version) {
    if (!search.has_verified) check_holding(*weights_, stage_options, work);
    search.has_verified = true;
    return nullptr;
  }
  const ManifestPtr target = reader.manifest(search.wanted.value_or(head->version), work.deadline);
  const auto is_held = [&] { return held_ && held_->manifest->checksum == target->checksum; };
  search.has_arrived = search.wanted.has_value();
  if (is_held() && search.has_verified) return nullptr;

  if (search.head_start) {
    Preview* preview = search.head_start->settle(work.deadline);
    if (!is_retry && search.head_start_generation == generation_) stage_options.preview = preview;
  }
  StagedVersion staged = stage_version(courier_, target, *weights_, stage_options, work);
  search.head_start.reset();
  if (is_held() && !staged.changed_tensors.empty()) disprove();
  if (!held_) {
    // Nothing shows that an earlier update saw the weights that this one has.
    const bool is_first = generation_++ == 0;
    if (is_first && staged.live && staged.live->manifest->version < target->version) {
      hold(std::move(staged.live));
    }
  }
  courier_.finish(target->version);
  search.has_verified = true;
  if (is_held()) return nullptr;
  return std::make_shared<PreparedUpdate>(shared_from_this(), std::move(staged),
                                          reader.downloaded_bytes() - search.bytes);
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
  Work work(options_.threads, Deadline(options.call, options_.runtime));
  const bool insists = options.version && options.wait == Seconds(0);
  const Deadline patience = insists ? work.deadline.for_waiting() : work.deadline;
  const Seconds end = options_.runtime->now() + options.wait;
  Search search{options.version};
  while (true) {
    {
      const Turnstile::Turn turn(turnstile_, work.deadline);
      search.bytes = courier_.reader().downloaded_bytes();
      const std::shared_ptr<PreparedUpdate> update = with_retries(
          work.deadline, end, [&](bool is_retry) { return look(search, is_retry, work); });
      if (update && commits) update->commit_in_turn();
      if (update || search.has_arrived) return update;
      if (!insists && options_.runtime->now() >= end) return nullptr;
      prepare_to_wait(search, work.deadline);
    }
    wait(search, insists ? patience.remaining() : end - options_.runtime->now(), work, patience);
  }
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
