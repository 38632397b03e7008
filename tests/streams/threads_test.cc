#include <thread>

#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

class Threads : public StreamFixture {
 protected:
  Threads() { runtime = system_runtime(); }
};

TEST_F(Threads, TwoThreadsSyncOneWorkerAndItsVersionNeverGoesBack) {
  constexpr std::uint64_t kLast = 60;
  publish();
  Worker worker(*this, trainer, {.threads = 2});
  const auto follow = [&](bool in_two_steps) {
    for (std::uint64_t seen = 0; seen < kLast;) {
      const SyncOptions options{.wait = Seconds(0.005)};
      const auto update =
          in_two_steps ? worker.subscriber.prepare(options) : worker.subscriber.sync(options);
      if (update && in_two_steps) fails<ConflictError>("", [&] { update->commit(); });
      const std::uint64_t version = worker.subscriber.version().value_or(seen);
      EXPECT_GE(version, seen);
      seen = version;
    }
  };
  {
    const std::jthread first(follow, false);
    const std::jthread second(follow, true);
    train_and_publish(kLast);
  }
  EXPECT_EQ(worker.model, trainer);
}

// Looks at the weights at the end of each commit, while no other thread can write.
class WatchedTarget final : public Target {
 public:
  WatchedTarget(Model& model, std::vector<Model>& seen)
      : model_(model), inner_(model.open()), seen_(seen) {}

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return inner_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return inner_->read(shard, box, scratch);
  }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return inner_->write(patches, direction);
  }
  void finish() override { seen_.push_back(model_); }

 private:
  Model& model_;
  std::shared_ptr<Target> inner_;
  std::vector<Model>& seen_;
};

TEST_F(Threads, RacingSyncsToDifferentVersionsOnlyEverLeaveWholeVersions) {
  train_and_publish(4);
  Model model = stranger();
  std::vector<Model> seen;
  Subscriber subscriber(store, std::make_shared<WatchedTarget>(model, seen));
  std::vector<std::jthread> threads(4);
  for (std::uint64_t version = 0; version < 4; ++version) {
    threads[version] = std::jthread([&, version] {
      for (int round = 0; round < 10; ++round) subscriber.sync({version});
    });
  }
  threads.clear();
  EXPECT_EQ(model, versions.at(subscriber.version().value()));
  EXPECT_GE(seen.size(), 4);
  for (const Model& left : seen) {
    EXPECT_TRUE(std::any_of(versions.begin(), versions.end(),
                            [&](const auto& entry) { return entry.second == left; }));
  }
}

TEST_F(Threads, AWaitingThreadBlocksNoCommitAndEndsOnItsStopToken) {
  train_and_publish(2);
  Worker worker(*this, versions[0]);
  const std::shared_ptr<Update> update = worker.subscriber.prepare();
  const std::jthread waiter([&](const std::stop_token& stop) {
    EXPECT_FAILS(TimeoutError, "stopped", worker.subscriber.prepare({9, {}, {.stop = stop}}));
  });
  update->commit();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Threads, CallsToOnePublisherTakeTurns) {
  publisher = make_publisher({.threads = 3});
  std::mutex mutex;
  std::vector<std::jthread> threads(3);
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    threads[seed] = std::jthread([&, seed] {
      Model model = Model::typical(seed);
      for (int round = 0; round < 4; ++round) {
        const Report report = seed == 0 ? publisher->publish(*model.open())
                                        : publisher->publish_async(*model.open())->result();
        const std::lock_guard lock(mutex);
        versions[report.version] = model;
      }
    });
  }
  threads.clear();
  for (std::uint64_t version = 0; version < 12; ++version)
    expect_joiner_reaches(version, {.threads = 3});
}

TEST_F(Threads, ManyTilesAreCodedAndWrittenInParallelWithAndWithoutAPatch) {
  trainer = Model();
  trainer.add("large", DType::kBF16, {1100, 512}, random);
  for (int i = 0; i < 300; ++i) trainer.add("w" + std::to_string(i), DType::kF32, {300}, random);
  publisher = make_publisher({.threads = 4});
  train_and_publish(3);
  for (const std::uint64_t budget : {0U, 1U << 30}) {
    Worker worker(*this, versions[0], {.patch_bytes = budget, .threads = 4});
    worker.sync();
    EXPECT_TRUE(worker.model == trainer);
  }
}

}  // namespace
}  // namespace sparsesync::test
