#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "relay/object_source.h"
#include "stream/reader.h"

namespace sparsesync {

// A directory store that another process, or another host, publishes into.
class ServedFolder final : public ObjectSource {
 public:
  explicit ServedFolder(const fs::path& folder);

  Lookup open(const std::string& key, const Deadline& deadline) override;
  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override;
  std::vector<Metric> metrics() override;
  std::vector<WorkerState> workers() override;

 private:
  // However many wait for a key, one of them looks for it.
  struct Watch {
    std::condition_variable changed;
    std::uint64_t looks = 0;
    bool has_lookout = false;
    bool has_appeared = false;
  };

  bool is_there(const std::string& key, bool is_thorough);
  ManifestPtr newest();  // Null if the stream cannot be read.

  fs::path folder_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Watch>> watches_;
  std::mutex reader_mutex_;
  StreamReader reader_;
};

}  // namespace sparsesync
