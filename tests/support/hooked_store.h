#pragma once

#include <atomic>
#include <functional>

#include "sparsesync/error.h"
#include "sparsesync/store.h"

namespace sparsesync::test {

struct Call {
  std::string verb;
  std::string key;
  const Deadline& deadline;

  [[nodiscard]] bool is(std::string_view other_verb, std::string_view part_of_key) const {
    return verb == other_verb && key.find(part_of_key) != std::string::npos;
  }
};

// One client's view of a store, which counts its traffic and lets a test step in.
class HookedStore final : public Store {
 public:
  using Hook = std::function<void(const Call&)>;

  explicit HookedStore(std::shared_ptr<Store> inner) : inner_(std::move(inner)) {}

  int lanes = 0;
  Hook before;
  Hook after;
  std::function<void(const Call&, std::optional<Buffer>&)> on_result;
  std::atomic<std::uint64_t> requests = 0;
  std::atomic<std::uint64_t> bytes_read = 0;
  std::atomic<std::uint64_t> bytes_written = 0;

  // A hook that runs `action` at the first matching call after `skipped` others.
  static Hook once(const std::string& verb, const std::string& part_of_key,
                   const std::function<void()>& action, int skipped = 0) {
    auto left = std::make_shared<std::atomic<int>>(skipped);
    return [=](const Call& call) {
      if (call.is(verb, part_of_key) && (*left)-- == 0) action();
    };
  }
  static Hook fail_once(const std::string& verb, const std::string& part_of_key, int skipped = 0) {
    return once(
        verb, part_of_key, [] { throw StoreError("injected failure"); }, skipped);
  }

  [[nodiscard]] std::string name() const override { return inner_->name(); }
  [[nodiscard]] int parallel_transfers() const override { return lanes; }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    const Call call{"get", key, deadline};
    std::optional<Buffer> result;
    around(call, [&] { result = inner_->get(key, range, deadline); });
    if (on_result) on_result(call, result);
    if (result) bytes_read += result->size();
    return result;
  }
  void put(const std::string& key, Bytes content, const Deadline& deadline) override {
    around({"put", key, deadline}, [&] { inner_->put(key, content, deadline); });
    bytes_written += content.size();
  }
  bool create(const std::string& key, Bytes content, const Deadline& deadline) override {
    bool is_new = false;
    around({"create", key, deadline}, [&] { is_new = inner_->create(key, content, deadline); });
    return is_new;
  }
  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline) override {
    std::vector<ObjectInfo> objects;
    around({"list", folder, deadline}, [&] { objects = inner_->list(folder, deadline); });
    return objects;
  }
  void remove(const std::string& key, const Deadline& deadline) override {
    around({"remove", key, deadline}, [&] { inner_->remove(key, deadline); });
  }

 private:
  void around(const Call& call, const std::function<void()>& request) {
    ++requests;
    if (before) before(call);
    request();
    if (after) after(call);
  }

  std::shared_ptr<Store> inner_;
};

}  // namespace sparsesync::test
