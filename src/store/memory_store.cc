#include <mutex>

#include "store/builtin.h"

namespace sparsesync {
namespace {

class MemoryStore final : public Store {
 public:
  explicit MemoryStore(std::string name) : name_(std::move(name)) {}

  [[nodiscard]] std::string name() const override { return name_; }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& /*deadline*/) override {
    require_valid_key(key);
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(key);
    if (found == objects_.end()) return std::nullopt;
    range = clip(range, found->second.size());
    const Bytes part = Bytes(found->second).subspan(range.offset, range.length);
    return Buffer(part.begin(), part.end());
  }

  void put(const std::string& key, Bytes content, const Deadline& /*deadline*/) override {
    require_valid_key(key);
    const std::lock_guard lock(mutex_);
    objects_[key].assign(content.begin(), content.end());
  }

  bool create(const std::string& key, Bytes content, const Deadline& /*deadline*/) override {
    require_valid_key(key);
    const std::lock_guard lock(mutex_);
    return objects_.try_emplace(key, content.begin(), content.end()).second;
  }

  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& /*deadline*/) override {
    require_valid_key(folder);
    const std::string prefix = folder + "/";
    const std::lock_guard lock(mutex_);
    std::vector<ObjectInfo> found;
    for (auto object = objects_.lower_bound(prefix);
         object != objects_.end() && object->first.starts_with(prefix); ++object) {
      found.push_back({object->first, object->second.size()});
    }
    return found;
  }

  void remove(const std::string& key, const Deadline& /*deadline*/) override {
    require_valid_key(key);
    const std::lock_guard lock(mutex_);
    objects_.erase(key);
  }

 private:
  std::string name_;
  std::mutex mutex_;
  std::map<std::string, Buffer> objects_;
};

}  // namespace

std::shared_ptr<Store> make_memory_store(std::string name) {
  return std::make_shared<MemoryStore>(std::move(name));
}

}  // namespace sparsesync
