#include "simulation/worker.h"

#include "format/keys.h"
#include "stream/retry.h"
#include "support/thread_group.h"

namespace sparsesync::test {

void SimulatedWorker::start() {
  World& world = world_;
  SubscriberOptions options{.threads = 1, .runtime = world.scheduler};
  if (!world.publisher_options.upload_base || (!world.network.is_healed() && world.one_in(2))) {
    options.base = world.publisher_options.base;
  }
  if (world.one_in(4)) options.patch_bytes = 0;
  if (ranks_ > 1 && world.publisher_options.profile == Profile::kSmallest &&
      !(world.is_always_cut && world.one_in(2))) {
    if (!cache_) cache_.emplace();
    options.cache_dir = cache_->path();
  }
  const std::shared_ptr<Store> store = world.network.connect();
  for (const std::shared_ptr<Group>& group : world.network.make_group(ranks_)) {
    options.group = group;
    const int rank = static_cast<int>(subscribers_.size());
    subscribers_.push_back(std::make_unique<Subscriber>(store, share_of(model_, rank), options));
  }
}

void SimulatedWorker::stop() {
  update_.clear();
  earlier_update_.clear();
  subscribers_.clear();
  least_version_ = 0;
  if (world_.network.is_healed() || world_.one_in(3)) model_.train(world_.random, 1);
}

void SimulatedWorker::step() {
  World& world = world_;
  // Only a worker that falls behind has a use for spans.
  if (steps_away_ > 0 && --steps_away_ > 0) return;
  if (world.has_spans && world.one_in(8)) steps_away_ = 10;
  if (subscribers_.empty()) start();
  const std::uint64_t choice = world.random() % 16;
  if (choice == 0) return overwrite();
  if (choice == 1 && !update_.empty() && update_[0]->info().undoable) {
    least_version_ = 0;
    return on_each_rank(ranks_, [&](int rank) { update_[rank]->undo(); });
  }
  if (choice == 2 && !earlier_update_.empty()) return commit(earlier_update_);
  if (choice < 5 && !update_.empty()) return commit(update_);
  if (choice == 5) {
    return take_update(
        {world.random() % (world.acknowledged.size() + 1), Seconds(0.1), world.call()});
  }
  take_update({.call = world.call()});
  // Only a worker that waits in step fetches and decodes early.
  while (world.one_in(2)) {
    check();
    take_update({.wait = Seconds(4), .call = world.call()});
  }
}

void SimulatedWorker::take_update(const SyncOptions& options) {
  World& world = world_;
  Updates update = prepare(options);
  if (update.empty()) return;
  if (options.version) least_version_ = 0;
  earlier_update_ = std::exchange(update_, std::move(update));
  if (options.version) {
    commit(std::exchange(update_, {}));
  } else if (!world.one_in(4)) {
    commit(update_);
  }
  ++world.tally["updates"];
  if (is_slice_) ++world.tally["updates of slices"];
  if (ranks_ > 1 && world.is_always_cut) ++world.tally["updates of groups on cut streams"];
  if (ranks_ > 1) ++world.tally[cache_ ? "updates of groups by mirrors" : "updates of groups"];
}

SimulatedWorker::Updates SimulatedWorker::prepare(const SyncOptions& options) {
  const Seconds start = world_.scheduler->now();
  before_prepare_.copy_from(model_);
  is_waiting_ = options.wait > Seconds(1);
  const auto end = [&] {
    is_waiting_ = false;
    require(model_ == before_prepare_, "prepare wrote");
  };
  Updates updates(ranks_);
  try {
    on_each_rank(ranks_, [&](int rank) { updates[rank] = subscribers_[rank]->prepare(options); });
  } catch (...) {
    end();
    throw;
  }
  end();
  const auto absent = std::ranges::count(updates, nullptr);
  require(absent == 0 || absent == ranks_, "only some of the ranks got an update");
  if (absent != 0) return {};
  if (must_see_overwrite(start, updates[0]->info().version)) overwritten_at_.reset();
  return updates;
}

// A waiting worker may have checked a tile up to a second before the version came to exist.
bool SimulatedWorker::must_see_overwrite(Seconds start, std::uint64_t version) const {
  const Seconds created =
      world_.network.first_request_to_write(keys::numbered(keys::kManifests, version));
  return overwritten_at_ < std::max(start, created - Seconds(1));
}

void SimulatedWorker::commit(const Updates& updates) {
  const CallOptions call = world_.call();
  on_each_rank(ranks_, [&](int rank) { updates[rank]->commit(call); });
}

void SimulatedWorker::overwrite() {
  Random& random = world_.random;
  auto& tensors = model_.tensors();
  auto& [name, tensor] = *std::next(tensors.begin(), static_cast<int>(random() % tensors.size()));
  for (std::uint64_t left = world_.one_in(2) ? 1 : tensor.bytes.size(); left > 0; --left) {
    const std::size_t at = random() % tensor.bytes.size();
    tensor.bytes[at] ^= 0x20;
    before_prepare_[name].bytes[at] ^= 0x20;
  }
  overwritten_at_ = world_.scheduler->now();
  ++world_.tally["overwrites"];
}

std::shared_ptr<Target> SimulatedWorker::share_of(Model& model, int rank) const {
  return open_arrays(slice_of(model, is_slice_ ? 1 : rank, is_slice_ ? 2 : ranks_, split_axis_));
}

Buffer SimulatedWorker::bits_of(Model& model, int rank) const {
  const std::shared_ptr<Target> share = share_of(model, rank);
  Buffer bits;
  Buffer scratch;
  for (std::size_t shard = 0; shard < share->shards().size(); ++shard) {
    const Bytes cells = share->read(shard, share->shards()[shard].box, scratch);
    bits.insert(bits.end(), cells.begin(), cells.end());
  }
  return bits;
}

void SimulatedWorker::check() {
  std::uint64_t newest = least_version_;
  for (int rank = 0; rank < std::ssize(subscribers_); ++rank) {
    const std::optional<std::uint64_t> version = subscribers_[rank]->version();
    if (!version) continue;
    require(*version >= least_version_ || world_.was_restored, "a worker went back to version {}",
            *version);
    newest = rank == 0 ? *version : std::min(newest, *version);
    if (overwritten_at_) continue;
    const auto is_held = [&](Model* published) {
      return ranks_ == 1 && !is_slice_ ? model_ == *published
                                       : bits_of(model_, rank) == bits_of(*published, rank);
    };
    require(std::ranges::any_of(world_.histories_of(*version), is_held),
            "a worker reports version {} and holds other bits", *version);
    ++world_.tally["versions of workers checked"];
  }
  least_version_ = newest;
}

void SimulatedWorker::require_sync_to(std::uint64_t version, const SyncOptions& options) {
  if (subscribers_.empty()) start();
  // A worker takes a store that is behind it for a lagging replica at first, which may lack its
  // version.
  for (int looks = 0; looks < 3 && world_.was_restored && !options.version; ++looks) {
    try {
      on_each_rank(ranks_, [&](int rank) { subscribers_[rank]->sync(); });
    } catch (const Error& error) {
      if (!is_transient(error)) throw;
    }
    world_.scheduler->sleep(Seconds(40));
  }
  on_each_rank(ranks_, [&](int rank) {
    subscribers_[rank]->sync(options);
    require(subscribers_[rank]->version() == version, "a worker did not reach version {}", version);
  });
  Model& published = world_.weights_of(version);
  require(is_slice_ ? bits_of(model_, 0) == bits_of(published, 0) : model_ == published,
          "a worker holds other bits than version {}", version);
}

}  // namespace sparsesync::test
