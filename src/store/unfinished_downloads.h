#pragma once

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <string>

namespace sparsesync {

// What a store's calls that failed or timed out had got of some objects, so that the next call goes
// on from there. It keeps the newest few. Any thread may call.
template <typename Download>
class UnfinishedDownloads {
 public:
  explicit UnfinishedDownloads(std::size_t most) : most_(most) {}

  void keep(const std::string& key, std::uint64_t offset, Download download) {
    const std::lock_guard lock(mutex_);
    entries_.push_back({{key, offset}, std::move(download)});
    if (entries_.size() > most_) entries_.pop_front();
  }

  std::optional<Download> take(const std::string& key, std::uint64_t offset) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, Start(key, offset), &Entry::start);
    if (found == entries_.end()) return std::nullopt;
    Download download = std::move(found->download);
    entries_.erase(found);
    return download;
  }

 private:
  using Start = std::pair<std::string, std::uint64_t>;
  struct Entry {
    Start start;
    Download download;
  };

  const std::size_t most_;
  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace sparsesync
