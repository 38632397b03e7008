#include "relay/relay_store.h"

#include "base/fail.h"
#include "base/waiting.h"
#include "store/builtin.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

constexpr Seconds kWakeInterval{0.1};

bool is_manifest_after(const std::string& key, const Manifest& head) {
  return key.starts_with(keys::kManifests) && keys::version_of(key) > head.version;
}

}  // namespace

bool OfflineRange::is_near(const Manifest& head) const {
  return whole && whole->stream == head.stream && whole->root == head.root &&
         head.replay_bytes <= whole->replay_bytes + anchor_bytes;
}

Lookup RelayStore::open(const std::string& key, Seconds patience, const Deadline& deadline) {
  const Seconds end = deadline.runtime().now() + patience;
  await([&] { return has_heard_ || cache_.is_cut_off(); }, patience, deadline);
  Lookup found = open_up_to(announced(), key, end - deadline.runtime().now(), deadline);
  // A link that has gone silent takes minutes to count as cut.
  const std::lock_guard lock(mutex_);
  if (is_spare_locked(key)) found.is_pending = false;
  return found;
}

Lookup RelayStore::open_up_to(const ManifestPtr& head, const std::string& key, Seconds patience,
                              const Deadline& deadline) {
  if (!head) {
    if (cache_.is_cut_off()) fail<StoreError>("upstream cannot be reached.");
    const std::lock_guard lock(mutex_);
    return {.is_pending = !has_heard_};
  }
  if (key == keys::kIndex) return {make_index(*head, deadline)};
  if (key.starts_with(keys::kEpochs) || is_manifest_after(key, *head)) return {};
  if (std::optional<HeldObject> content = cache_.find(key)) return {std::move(content)};
  if (!is_worth_fetching(key)) return {};
  return fetch(key, patience, deadline);
}

Lookup RelayStore::fetch(const std::string& key, Seconds patience, const Deadline& deadline) {
  const Seconds end = deadline.runtime().now() + patience;
  const Cache::Arrival arrival = cache_.fetch(key);
  while (arrival.wait_for(kWakeInterval) != std::future_status::ready) {
    deadline.check("fetching from upstream");
    if (deadline.runtime().now() >= end) return {.is_pending = true};
  }
  return {arrival.get()};
}

// A worker that is told that such an object is gone makes do with the relay's anchor.
bool RelayStore::is_spare_locked(const std::string& key) const {
  const std::optional<std::uint64_t> version = keys::version_of(key);
  return offline_range_.whole && version &&
         (key.starts_with(keys::kAnchors) || *version < offline_range_.start);
}

bool RelayStore::is_worth_fetching(const std::string& key) {
  const std::lock_guard lock(mutex_);
  const std::optional<std::uint64_t> version = keys::version_of(key);
  // Upstream's spans are left out where they would only draw workers across the link.
  if (key == keys::kSpanList)
    return !cache_.is_cut_off() && !(head_ && offline_range_.is_near(*head_));
  if (version && *version < floor_ && !key.starts_with(keys::kManifests)) return false;
  // The relay itself waits for these, so that each worker's look does not cross the link.
  if (head_ && keys::attempt_of(key) == expected_attempt(*head_)) return false;
  if (!cache_.is_cut_off()) return true;
  if (is_spare_locked(key)) return false;
  fail<StoreError>("{} is not here, and upstream cannot be reached.", key);
}

// Upstream's anchors are left out where they would only draw workers across the link.
HeldObject RelayStore::make_index(const Manifest& head, const Deadline& deadline) {
  const std::vector<std::uint64_t> own = list_numbers(*this, keys::kAnchors, deadline);
  std::set<std::uint64_t> anchors(own.begin(), own.end());
  const std::lock_guard lock(mutex_);
  if (!offline_range_.is_near(head) && !cache_.is_cut_off()) {
    anchors.insert(upstream_anchors_.begin(), upstream_anchors_.end());
  }
  return HeldObject(make_record(Index{head.version, {anchors.lower_bound(floor_), anchors.end()}}));
}

int RelayStore::parallel_transfers() const {
  return cache_.upstream().parallel_transfers();
}

std::optional<Buffer> RelayStore::get(const std::string& key, ByteRange range,
                                      const Deadline& deadline) {
  Lookup found;
  do {
    deadline.check("fetching from upstream");
    found = open_up_to(head(), key, Seconds(1), deadline);
  } while (found.is_pending);
  if (!found.content) return std::nullopt;
  range = clip(range, found.content->size());
  return found.content->read(range.offset, range.length);
}

void RelayStore::wait_for(const std::string& key, Seconds longest, const Deadline& deadline) {
  const auto is_announced = [&] {
    const ManifestPtr head = announced_locked();
    const bool is_part = key.starts_with(keys::kManifests) || keys::is_bucket(key);
    return early_.contains(key) || (head && is_part && keys::version_of(key) <= head->version);
  };
  await(is_announced, longest, deadline);
}

void RelayStore::await_other_head(const ManifestPtr& seen, Seconds longest,
                                  const Deadline& deadline) {
  await([&] { return head_ != seen; }, longest, deadline);
}

void RelayStore::await(const std::function<bool()>& is_ready, Seconds longest,
                       const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  wait_at_most(longest, changed_, lock, is_ready, deadline, "waiting for a new version");
}

void RelayStore::put(const std::string& key, Bytes content, const Deadline& deadline) {
  cache_.local().put(key, content, deadline);
}

bool RelayStore::create(const std::string& key, Bytes content, const Deadline& deadline) {
  return cache_.local().create(key, content, deadline);
}

std::vector<ObjectInfo> RelayStore::list(const std::string& folder, const Deadline& deadline) {
  return cache_.local().list(folder, deadline);
}

void RelayStore::remove(const std::string& key, const Deadline& /*deadline*/) {
  cache_.remove(key);
}

ManifestPtr RelayStore::head() const {
  const std::lock_guard lock(mutex_);
  return head_;
}

ManifestPtr RelayStore::announced() const {
  const std::lock_guard lock(mutex_);
  return announced_locked();
}

// A version is announced before its buckets are here, unless they cannot come.
ManifestPtr RelayStore::announced_locked() const {
  return cache_.is_cut_off() && offline_range_.whole && offline_range_.is_stuck
             ? offline_range_.whole
             : head_;
}

void RelayStore::set_head(ManifestPtr head) {
  const std::lock_guard lock(mutex_);
  if (!head || !head_ || head->stream != head_->stream) {
    offline_range_ = {};
    floor_ = 0;
  }
  has_heard_ = true;
  if (head != head_) early_.clear();
  head_ = std::move(head);
  changed_.notify_all();
}

bool RelayStore::fetch_early(const Attempt& /*attempt*/, const std::string& key,
                             const Deadline& deadline) {
  if (!fetch(key, deadline.remaining(), deadline).content) return false;
  if (!cache_.find(key)) fail<CorruptError>("{} is damaged, or cannot be kept here.", key);
  const std::lock_guard lock(mutex_);
  early_.insert(key);
  changed_.notify_all();
  return true;
}

OfflineRange RelayStore::offline_range() const {
  const std::lock_guard lock(mutex_);
  return offline_range_;
}

void RelayStore::set_offline_range(OfflineRange offline_range) {
  const std::lock_guard lock(mutex_);
  if (offline_range.whole && (!head_ || offline_range.whole->stream != head_->stream)) return;
  offline_range_ = std::move(offline_range);
}

void RelayStore::forget_offline_range() {
  const std::lock_guard lock(mutex_);
  offline_range_ = {};
  floor_ = 0;
}

void RelayStore::raise_floor(const Manifest& head, std::uint64_t oldest) {
  const std::lock_guard lock(mutex_);
  if (head_ && head_->stream == head.stream) floor_ = std::max(floor_, oldest);
}

void RelayStore::set_upstream_anchors(std::vector<std::uint64_t> versions) {
  const std::lock_guard lock(mutex_);
  upstream_anchors_ = std::move(versions);
}

}  // namespace sparsesync
