#include "sparsesync/subscriber.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/fail.h"
#include "stream/await.h"
#include "stream/retry.h"
#include "subscribe/prepared_update.h"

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

// After a restore, one rank may know a version of the old history and another that of the new.
void require_common(const Manifest& target, GroupCall& call) {
  Buffer mine;
  put_fixed(mine, target.checksum);
  if (call.ranks.agrees(std::move(mine))) return;
  fail<StoreError>(
      "the ranks disagree on what version {} is. If the store was just restored, try again in a "
      "minute.",
      target.version);
}

}  // namespace

class Subscriber::Impl {
 public:
  Impl(std::shared_ptr<Store> store, std::shared_ptr<Target> weights, SubscriberOptions options)
      : state_(std::make_shared<SubscriberState>(std::move(store), std::move(weights),
                                                 std::move(options))) {}

  std::shared_ptr<Update> prepare(SyncOptions options, bool commits);
  void close() { closing_.request_stop(); }
  [[nodiscard]] std::optional<std::uint64_t> version() const { return state_->version(); }

 private:
  // What one call has found out so far.
  struct Search {
    std::optional<std::uint64_t> wanted;
    bool has_wait = false;
    bool is_store_silent = false;
    Seconds start{0};  // Of this try.
    ManifestPtr head;
    bool has_verified = false;
    bool has_arrived = false;  // The version that was asked for exists.
    std::uint64_t next_version = 0;
    std::uint64_t bytes_before = 0;
    std::optional<EarlyDecoder> early;
    std::uint64_t early_generation = 0;
  };

  void invalidate_unless_common(GroupCall& call);
  std::shared_ptr<Update> search_for_update(const SyncOptions& options, bool commits);
  ManifestPtr common_head(Search& search, GroupCall& call);
  std::shared_ptr<PreparedUpdate> try_to_prepare(Search& search, bool is_retry, GroupCall& call);
  std::shared_ptr<PreparedUpdate> prepare_with_retries(Search& search, Seconds end,
                                                       GroupCall& call);
  std::shared_ptr<PreparedUpdate> make_update(const PrepareRequest& request, const Search& search,
                                              GroupCall& call);
  void start_early_decoding(Search& search, const Deadline& deadline);
  void wait(Search& search, Seconds longest, GroupCall& call, const Deadline& patience);

  const std::shared_ptr<SubscriberState> state_;
  const SubscriberOptions& options_ = state_->options;
  StreamClient& client_ = *state_->client;
  std::stop_source closing_;
};

std::shared_ptr<Update> Subscriber::Impl::prepare(SyncOptions options, bool commits) {
  if (!(options.wait >= Seconds(0))) fail<std::invalid_argument>("wait must be zero or more");
  if (closing_.stop_requested()) fail<std::invalid_argument>("the subscriber is closed");
  std::stop_source stop;
  const std::stop_callback by_caller(options.call.stop, [&] { stop.request_stop(); });
  const std::stop_callback by_close(closing_.get_token(), [&] { stop.request_stop(); });
  options.call.stop = stop.get_token();
  try {
    return search_for_update(options, commits);
  } catch (const TimeoutError&) {
    if (!closing_.stop_requested()) throw;
    // Only with a wait does null not claim that the weights are the wanted version.
    if (options.wait > Seconds(0)) return nullptr;
    fail<TimeoutError>("the subscriber was closed during the call.");
  }
}

std::shared_ptr<Update> Subscriber::Impl::search_for_update(const SyncOptions& options,
                                                            bool commits) {
  GroupCall call = state_->start_call(options_.threads, options.call);
  const bool insists = options.version && options.wait == Seconds(0);
  const Deadline patience = insists ? call.deadline.for_waiting() : call.deadline;
  const Seconds end = options_.runtime->now() + options.wait;
  Search search{options.version, options.wait > Seconds(0)};
  std::optional<CallLock> lock(std::in_place, state_->mutex, call.deadline);
  call.ranks.begin_call(describe_search(options, commits, options_));
  std::shared_ptr<PreparedUpdate> update;
  try {
    call.ranks.all_or_none([&] {
      while (true) {
        search.bytes_before = client_.reader().downloaded_bytes();
        search.start = options_.runtime->now();
        update = prepare_with_retries(search, end, call);
        if (update || search.has_arrived) return;
        if (call.ranks.any(!insists && options_.runtime->now() >= end)) return;
        // A lone rank lets other threads in while it waits. In a group, that would mix their
        // exchanges.
        if (call.ranks.is_alone()) {
          start_early_decoding(search, call.deadline);
          lock.reset();
        }
        const Seconds start = options_.runtime->now();
        const Seconds longest = insists ? patience.remaining() : end - start;
        wait(search, longest, call, patience);
        const Seconds round_trip = client_.reader().round_trip();
        const bool has_ended_early = options_.runtime->now() - start <
                                     std::min(longest, longest_await(round_trip)) + round_trip;
        if (!lock) lock.emplace(state_->mutex, call.deadline);
        if (has_ended_early || round_trip > kNearRoundTrip) {
          client_.reader().expect_next(search.early ? search.early->take_answers()
                                                    : ObjectReader::Answers());
        }
      }
    });
  } catch (...) {
    try {
      if (!lock) lock.emplace(state_->mutex, call.deadline.afterwards(Seconds(0)));
      state_->weights->note_no_update();
    } catch (const TimeoutError&) {
      // Another thread is using the weights, and will let go of them.
    }
    throw;
  }
  if (!update) state_->weights->note_no_update();
  if (update && commits) update->commit_locked(options.call, call);
  return update;
}

std::shared_ptr<PreparedUpdate> Subscriber::Impl::prepare_with_retries(Search& search, Seconds end,
                                                                       GroupCall& call) {
  std::shared_ptr<PreparedUpdate> update;
  std::exception_ptr final_failure;
  with_retries(call.deadline, end, [&](bool is_retry) {
    try {
      call.ranks.all_or_none([&] { update = try_to_prepare(search, is_retry, call); });
    } catch (...) {
      const bool gives_up =
          std::exchange(search.is_store_silent, false) && options_.runtime->now() >= end;
      if (!call.ranks.is_broken() && !(search.has_wait && call.ranks.any(gives_up))) throw;
      final_failure = std::current_exception();
    }
  });
  if (final_failure) std::rethrow_exception(final_failure);
  return update;
}

// Null if the weights are verified to be as new as the stream lets them be.
std::shared_ptr<PreparedUpdate> Subscriber::Impl::try_to_prepare(Search& search, bool is_retry,
                                                                 GroupCall& call) {
  invalidate_unless_common(call);
  const ManifestPtr head = common_head(search, call);
  search.has_arrived = false;
  search.head = head;
  search.next_version = search.wanted.value_or(head ? head->version + 1 : 0);
  if (!head || search.wanted > head->version) {
    if (!search.has_verified) check_position(*state_, call);
    search.has_verified = true;
    return nullptr;
  }
  PrepareRequest request{
      client_.reader().manifest(search.wanted.value_or(head->version), call.deadline), is_retry};
  require_common(*request.target, call);
  search.has_arrived = search.wanted.has_value();
  if (state_->is_at(*request.target) && search.has_verified) return nullptr;
  if (search.early) {
    search.early->stop_fetching(call.deadline);
    if (!is_retry && search.early_generation == state_->generation) request.early = &*search.early;
  }
  std::shared_ptr<PreparedUpdate> update = make_update(request, search, call);
  search.early.reset();
  search.has_verified = true;
  return update;
}

std::shared_ptr<PreparedUpdate> Subscriber::Impl::make_update(const PrepareRequest& request,
                                                              const Search& search,
                                                              GroupCall& call) {
  const BusMeter meter;
  const Manifest& target = *request.target;
  Preparation prepared = prepare_version(*state_, request, call);
  if (call.ranks.any(state_->is_at(target) && !prepared.changed_tensors.empty()))
    state_->invalidate(prepared.changed_tensors);
  if (!state_->position()) {
    // Nothing shows that an earlier update saw the weights that this one has.
    const bool is_first = state_->generation++ == 0;
    if (is_first && prepared.found && prepared.found->manifest->version < target.version) {
      state_->set_position(prepared.found);
    }
  }
  invalidate_unless_common(call);
  const bool undoable =
      !call.ranks.any(!prepared.write.is_undoable() || prepared.load || prepared.loses_old_cells);
  client_.forget_all_but(target.version);
  if (state_->is_at(target)) return nullptr;
  UpdateInfo info{.bytes = client_.reader().downloaded_bytes() - search.bytes_before,
                  .undoable = undoable,
                  .backend = meter.use().backend(),
                  .bus_bytes = meter.use().bus_bytes};
  info.verify_seconds = prepared.verify_time.count();
  info.fetch_seconds = (options_.runtime->now() - search.start - prepared.verify_time).count();
  return std::make_shared<PreparedUpdate>(state_, std::move(prepared), std::move(info));
}

// The ranks' positions differ after a call that timed out on some of them only.
void Subscriber::Impl::invalidate_unless_common(GroupCall& call) {
  Buffer mine;
  if (state_->position()) put_fixed(mine, state_->position()->manifest->checksum);
  if (!call.ranks.agrees(std::move(mine))) state_->invalidate();
}

// The newest version that every rank can see.
ManifestPtr Subscriber::Impl::common_head(Search& search, GroupCall& call) {
  ManifestPtr head;
  try {
    head = search.has_wait ? look_for_head(client_.reader(), call.deadline)
                           : client_.reader().head(call.deadline);
  } catch (const SilentStore& silence) {
    // Only one rank may have met it, and all must agree on whether to try again.
    search.is_store_silent = true;
    throw StoreError(silence.what());
  }
  Buffer mine;
  if (head) put_fixed(mine, std::array{head->stream, head->version});
  const std::vector<Buffer> heads = call.ranks.gather(std::move(mine));
  if (std::ranges::count(heads, Buffer()) > 0) return nullptr;
  std::uint64_t version = kLastVersion;
  for (const Buffer& other : heads) {
    WireReader reader(other, kRankMessage);
    if (reader.fixed<std::uint64_t>() != head->stream) {
      fail<StoreError>("the ranks see different streams at {}. Give them all the same store.",
                       quote(client_.reader().store().name()));
    }
    version = std::min(version, reader.fixed<std::uint64_t>());
  }
  return client_.reader().manifest(version, call.deadline);
}

// Only a worker in step can use the next buckets, and one with a subset or a slice needs few of
// them. An engine's may be for its mirror.
void Subscriber::Impl::start_early_decoding(Search& search, const Deadline& deadline) {
  const bool is_in_step = search.head && state_->is_at(*search.head) &&
                          search.next_version == search.head->version + 1 && !options_.only &&
                          !state_->engine && state_->position()->partial_digests.empty();
  if (!is_in_step || search.early_generation != state_->generation) search.early.reset();
  if (is_in_step && !search.early)
    search.early.emplace(client_.fetcher(), *state_->position(), deadline);
  search.early_generation = state_->generation;
}

void Subscriber::Impl::wait(Search& search, Seconds longest, GroupCall& call,
                            const Deadline& patience) {
  if (!search.early)
    return await_version(client_.reader().store(), search.next_version, longest, patience,
                         client_.reader().round_trip());
  while (search.early->await_work(longest, patience)) {
    const CallLock lock(state_->mutex, call.deadline);
    if (search.early_generation == state_->generation) {
      search.early->decode_some(*state_->weights, state_->live_options(Coverage::kWhole),
                                lock.number(), call);
    } else {
      search.early->give_up();
    }
  }
}

Subscriber::Subscriber(std::shared_ptr<Store> store, std::shared_ptr<Target> weights,
                       SubscriberOptions options)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(weights), std::move(options))) {}

std::shared_ptr<Update> Subscriber::prepare(const SyncOptions& options) {
  return impl_->prepare(options, false);
}

std::shared_ptr<Update> Subscriber::sync(const SyncOptions& options) {
  return impl_->prepare(options, true);
}

void Subscriber::close() {
  impl_->close();
}

std::optional<std::uint64_t> Subscriber::version() const {
  return impl_->version();
}

}  // namespace sparsesync
