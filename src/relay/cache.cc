#include "relay/cache.h"

#include "base/bounds.h"
#include "base/fail.h"
#include "base/folder.h"
#include "format/bucket.h"
#include "format/frame.h"
#include "store/builtin.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

constexpr const char* kMarker = "relay";
// Smaller objects are verified each time, and not remembered.
constexpr std::uint64_t kSmallBytes = 4 * limits::kKiB;
constexpr std::size_t kMostArrivals = 4096;
constexpr std::size_t kMostAnchorRecords = 256;
// The manifests come last, because the newest says whose objects these are.
constexpr std::array<const char*, 5> kFolders = {keys::kSpans, keys::kAnchors, keys::kData,
                                                 keys::kMeta, keys::kManifests};

File lock_marker(const fs::path& folder) {
  make_folders(folder);
  File marker(folder / kMarker, File::Mode::kOpenOrCreate);
  if (!marker.try_lock(File::Lock::kExclusive)) {
    fail<ConflictError>("another relay is using {}. Give each its own folder.", quote_path(folder));
  }
  return marker;
}

// A relay deletes from its folder, so it must never take over a publisher's.
File claim_folder(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase(names, "lost+found");
  if (!names.empty() && !is_present(folder / kMarker)) {
    fail<ConflictError>(
        "{} is not empty, and not a relay's. With --upstream, STORE is where the relay keeps its "
        "copies: name a new folder.",
        quote_path(folder));
  }
  File marker = lock_marker(folder);
  sweep_drafts(folder);
  return marker;
}

bool is_intact(const std::string& key, Bytes bytes) {
  return count_sound_frames(bytes) == (keys::is_bucket(key) ? kFramesInBucket : 1);
}

}  // namespace

bool is_abandoned_cache(const fs::path& folder) {
  try {
    const std::optional<File> marker = File::open_if_present(folder / kMarker, File::Mode::kUpdate);
    return marker && marker->try_lock(File::Lock::kExclusive);
  } catch (const Error&) {
    return false;  // Another user's.
  }
}

Cache::Cache(const fs::path& folder, std::shared_ptr<Store> upstream, Warn warn)
    : folder_(fs::absolute(folder)),
      marker_(claim_folder(folder)),
      local_(open_directory_store(folder)),
      upstream_(std::move(upstream)),
      warn_(std::move(warn)),
      // Fetching ahead takes half of the lanes, and leaves the others to the workers.
      transfers_(2 * std::max(upstream_->parallel_transfers(), 1), Deadline()) {}

std::optional<HeldObject> Cache::find(const std::string& key) {
  std::optional<File> file = File::open_if_present(folder_ / key, File::Mode::kReadUnlessLink);
  std::unique_lock lock(mutex_);
  if (!file) {
    const auto record = upstream_anchor_records_.find(key);
    return record == upstream_anchor_records_.end() ? std::nullopt : std::optional(record->second);
  }
  const HeldObject content(std::move(*file));
  const auto is_verified = [&] {
    const auto found = verified_tags_.find(key);
    return found != verified_tags_.end() && found->second == content.tag();
  };
  if (is_verified()) return content;
  lock.unlock();
  std::unique_lock turn(verifying_, std::defer_lock);
  if (content.size() > kSmallBytes) {
    turn.lock();
    const std::lock_guard again(mutex_);
    if (is_verified()) return content;
  }
  if (!is_intact(key, content.read(0, content.size()))) {
    warn_(fmt::format("{} is damaged, and is removed.", describe_object(*local_, key)));
    remove(key);
    ++losses_;
    return std::nullopt;
  }
  lock.lock();
  if (content.size() > kSmallBytes) verified_tags_[key] = content.tag();
  return content;
}

Cache::Arrival Cache::fetch(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (const auto found = arrivals_.find(key); found != arrivals_.end()) return found->second;
  if (arrivals_.size() >= kMostArrivals) fail<StoreError>("too many objects are being fetched.");
  const auto promise = std::make_shared<std::promise<std::optional<HeldObject>>>();
  transfers_.add([this, key, promise](const Deadline& deadline) {
    const auto forget = [&] {
      const std::lock_guard again(mutex_);
      arrivals_.erase(key);
    };
    try {
      // It may have arrived since the caller looked.
      std::optional<HeldObject> content = find(key);
      if (!content) content = fetch_now(key, deadline);
      forget();
      promise->set_value(std::move(content));
    } catch (...) {
      forget();
      promise->set_exception(std::current_exception());
    }
  });
  return arrivals_[key] = promise->get_future().share();
}

std::optional<HeldObject> Cache::fetch_now(const std::string& key, const Deadline& deadline) {
  const std::uint64_t generation = generation_;
  std::optional<Buffer> bytes;
  try {
    bytes = upstream_->get(key, {0, limits::kBucketBytes}, deadline.for_waiting());
  } catch (const Error& error) {
    deadline.check("fetching from upstream");
    note_failure(error.what());
    throw StoreError(error.what());
  }
  note_contact();
  if (!bytes) return std::nullopt;
  fetched_bytes_ += bytes->size();
  return admit(key, std::move(*bytes), generation);
}

// What is not kept is still passed on, so that the reader can say what is wrong with it.
HeldObject Cache::admit(const std::string& key, Buffer bytes, std::uint64_t generation) {
  const std::shared_lock not_clearing(clearing_);
  if (generation != generation_ || key == keys::kIndex || key == keys::kSpanList ||
      !is_intact(key, bytes)) {
    return HeldObject(std::move(bytes));
  }
  if (key.starts_with(keys::kAnchors)) {
    const std::lock_guard lock(mutex_);
    if (upstream_anchor_records_.size() >= kMostAnchorRecords) upstream_anchor_records_.clear();
    return upstream_anchor_records_.insert_or_assign(key, HeldObject(std::move(bytes)))
        .first->second;
  }
  try {
    renew_claim();
    local_->put(key, bytes, Deadline());
    cannot_write_ = false;
    HeldObject content(File(folder_ / key, File::Mode::kRead));
    const std::lock_guard lock(mutex_);
    if (content.size() > kSmallBytes) verified_tags_[key] = content.tag();
    return content;
  } catch (const Error& error) {
    if (!cannot_write_.exchange(true)) {
      warn_(fmt::format("{} Until the folder can be written, objects may be fetched many times.",
                        error.what()));
    }
    return HeldObject(std::move(bytes));
  }
}

// Emptying the folder under the relay takes the marker away, and with it the lock.
void Cache::renew_claim() {
  const std::lock_guard lock(claiming_);
  const std::optional<File> named = File::open_if_present(folder_ / kMarker);
  if (!named || named->stamp().inode != marker_.stamp().inode) marker_ = lock_marker(folder_);
}

void Cache::remove(const std::string& key) {
  local_->remove(key, Deadline());
  const std::lock_guard lock(mutex_);
  verified_tags_.erase(key);
}

void Cache::distrust() {
  const std::lock_guard lock(mutex_);
  ++losses_;
  verified_tags_.clear();
  upstream_anchor_records_.clear();
}

void Cache::clear() {
  const std::lock_guard alone(clearing_);
  ++generation_;
  for (const char* folder : kFolders) {
    for (const ObjectInfo& object : local_->list(folder, Deadline())) remove(object.key);
  }
  distrust();
}

void Cache::note_contact() {
  if (is_cut_off_.exchange(false)) warn_("upstream answers again.");
}

void Cache::note_failure(std::string_view why) {
  if (!is_cut_off_.exchange(true)) warn_(fmt::format("{} Serving what is here meanwhile.", why));
}

std::vector<Metric> Cache::metrics() {
  std::uint64_t stored_bytes = 0;
  for (const ObjectInfo& object : local_->list(keys::kData, Deadline()))
    stored_bytes += object.bytes;
  return {
      {"sparsesync_upstream_up", "Whether upstream answered last time.", is_cut_off_ ? 0U : 1U},
      {"sparsesync_upstream_bytes_total", "Bytes of objects that were fetched.", fetched_bytes_},
      {"sparsesync_stored_bytes", "Bytes of deltas, anchors and spans on disk.", stored_bytes}};
}

}  // namespace sparsesync
