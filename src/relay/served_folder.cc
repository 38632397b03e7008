#include "relay/served_folder.h"

#include <utility>

#include "base/folder.h"
#include "format/keys.h"
#include "sparsesync/error.h"
#include "store/builtin.h"

namespace sparsesync {
namespace {

// Polling, because inotify misses what another host writes over NFS.
constexpr Seconds kLookInterval{0.002};
// Only a listing makes NFS forget that a file was missing, and it costs far more than a look.
constexpr std::uint64_t kLooksPerListing = 25;
constexpr Seconds kHandoverInterval{0.1};

}  // namespace

ServedFolder::ServedFolder(const fs::path& folder)
    : folder_(fs::absolute(folder)), reader_(open_directory_store(folder)) {}

Lookup ServedFolder::open(const std::string& key, const Deadline& /*deadline*/) {
  std::optional<File> file = open_object(folder_, key, File::Mode::kReadUnlessLink);
  if (!file) return {};
  return {HeldObject(std::move(*file))};
}

bool ServedFolder::is_there(const std::string& key, bool is_thorough) {
  const auto has = [&](const std::string& name) {
    return is_thorough ? open(name, Deadline()).content.has_value() : is_present(folder_ / name);
  };
  try {
    return has(key) || (keys::is_bucket(key) &&
                        has(keys::numbered(keys::kManifests, keys::version_of(key).value())));
  } catch (const Error&) {
    return true;  // The waiters' own look reports it.
  }
}

void ServedFolder::wait_for(const std::string& key, Seconds longest, const Deadline& deadline) {
  const Seconds end = deadline.runtime().now() + longest;
  std::unique_lock lock(mutex_);
  std::erase_if(watches_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Watch> watch = watches_[key].lock();
  if (!watch || watch->has_appeared) watches_[key] = watch = std::make_shared<Watch>();
  while (!watch->has_appeared && deadline.runtime().now() < end) {
    deadline.check("waiting for a new version");
    if (std::exchange(watch->has_lookout, true)) {
      watch->changed.wait_for(lock, std::min(kHandoverInterval, end - deadline.runtime().now()));
      continue;
    }
    const bool is_thorough = ++watch->looks % kLooksPerListing == 0;
    lock.unlock();
    const bool has_appeared = is_there(key, is_thorough);
    if (!has_appeared) deadline.runtime().sleep(kLookInterval);
    lock.lock();
    watch->has_lookout = false;
    watch->has_appeared = has_appeared;
  }
  // Either all are done, or another takes over the looking.
  watch->has_appeared ? watch->changed.notify_all() : watch->changed.notify_one();
}

ManifestPtr ServedFolder::newest() {
  const std::lock_guard lock(reader_mutex_);
  try {
    ManifestPtr head = reader_.head(Deadline());
    if (head) reader_.keep_only(head->version);
    return head;
  } catch (const Error&) {
    return nullptr;
  }
}

std::vector<Metric> ServedFolder::metrics() {
  const ManifestPtr head = newest();
  return head ? std::vector{version_metric(head->version)} : std::vector<Metric>();
}

std::vector<WorkerState> ServedFolder::workers() {
  return {state_at(newest())};
}

}  // namespace sparsesync
