#pragma once

#include "maintain/stream_admin.h"
#include "sparsesync/sparsesync.h"
#include "store/builtin.h"
#include "support/expect.h"
#include "support/hooked_store.h"
#include "support/model.h"
#include "support/virtual_runtime.h"

namespace sparsesync::test {

// A trainer and a store. Each side has its own link to the store, and time is virtual.
class StreamFixture : public ::testing::Test {
 protected:
  struct Worker {
    Worker(const StreamFixture& fixture, Model start, SubscriberOptions options = {})
        : link(std::make_shared<HookedStore>(fixture.store)),
          model(std::move(start)),
          subscriber(link, model.open(), (options.runtime = fixture.runtime, options)) {}

    // The bytes that a sync downloads.
    std::uint64_t sync(std::optional<std::uint64_t> version = std::nullopt) {
      const std::uint64_t before = link->bytes_read;
      subscriber.sync({version});
      return link->bytes_read - before;
    }

    std::shared_ptr<HookedStore> link;
    Model model;
    Subscriber subscriber;
  };

  std::unique_ptr<Publisher> make_publisher(PublisherOptions options = {},
                                            const std::shared_ptr<Store>& link = nullptr) {
    options.runtime = runtime;
    return std::make_unique<Publisher>(link ? link : uplink, std::move(options));
  }

  // Publishes the trainer as it is, and remembers what the version holds.
  Report publish(const PublishOptions& options = {}) {
    if (!publisher) publisher = make_publisher();
    Report report = publisher->publish(*trainer.open(), options);
    versions[report.version] = trainer;
    return report;
  }

  Report train_and_publish(int steps = 1, double share = 0.01) {
    Report report;
    for (int step = 0; step < steps; ++step) {
      trainer.train(random, share, "d");
      report = publish();
    }
    return report;
  }

  // Weights of the right shapes, and the wrong values.
  static Model stranger() { return Model::typical(999); }

  void expect_joiner_reaches(std::uint64_t version, SubscriberOptions options = {},
                             Model start = stranger()) {
    Worker joiner(*this, std::move(start), std::move(options));
    joiner.sync(version);
    EXPECT_EQ(joiner.subscriber.version(), version);
    EXPECT_EQ(joiner.model, versions.at(version));
  }

  StreamAdmin stream_at(const std::shared_ptr<Store>& link) {
    return StreamAdmin(link ? link : store, {.runtime = runtime});
  }
  Collected gc(std::uint64_t keep, const std::shared_ptr<Store>& link = nullptr) {
    return stream_at(link).gc(keep);
  }
  std::uint64_t anchor(std::uint64_t version, const std::shared_ptr<Store>& link = nullptr) {
    return stream_at(link).anchor(version).bytes;
  }
  AuditFindings audit() { return stream_at(store).verify(); }

  std::vector<ObjectInfo> objects(const std::string& part_of_key = "") {
    std::vector<ObjectInfo> found = store->list("data", Deadline());
    std::erase_if(found, [&](const ObjectInfo& object) {
      return object.key.find(part_of_key) == std::string::npos;
    });
    return found;
  }
  // Flips a bit near the end of an object.
  void damage(const std::string& key) {
    Buffer bytes = store->get(key, {0, UINT64_MAX}, Deadline()).value();
    bytes.at(bytes.size() - 9) ^= 1;
    store->put(key, bytes, Deadline());
  }
  void delete_stream() {
    for (const char* part : {"manifests", "data", "meta", "anchors", "epochs", "spans"}) {
      for (const ObjectInfo& object : store->list(part, Deadline())) {
        store->remove(object.key, Deadline());
      }
    }
    store->remove("index", Deadline());
  }

  static constexpr std::uint64_t kAnchorBytes = 80'000;  // A little less than a typical model's.

  Random random{1};
  std::shared_ptr<Runtime> runtime = std::make_shared<VirtualRuntime>();
  std::shared_ptr<Store> store = make_memory_store("the store");
  std::shared_ptr<HookedStore> uplink = std::make_shared<HookedStore>(store);
  TemporaryFolder folder;
  Model trainer = Model::typical();
  std::map<std::uint64_t, Model> versions;
  std::unique_ptr<Publisher> publisher;
};

}  // namespace sparsesync::test
