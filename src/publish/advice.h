#pragma once

#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace sparsesync {

// What the user has yet to hear. A text that was added before is dropped. Any thread may call.
class Advice {
 public:
  void add(const std::string& text) {
    const std::lock_guard lock(mutex_);
    if (known_.insert(text).second) unheard_.push_back(text);
  }
  void add_all(const std::vector<std::string>& texts) {
    for (const std::string& text : texts) add(text);
  }
  std::vector<std::string> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(unheard_, {});
  }

 private:
  std::mutex mutex_;
  std::set<std::string> known_;
  std::vector<std::string> unheard_;
};

}  // namespace sparsesync
