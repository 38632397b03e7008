#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

class Tracking : public StreamFixture {
 protected:
  void SetUp() override {
    publisher = make_publisher({.tracker = tracker});
    publish();
  }

  void tracked_step(double share = 0.01) {
    tracker->begin_step(*trainer.open());
    trainer.train(random, share);
    tracker->end_step(*trainer.open());
  }
  void expect_worker_in_step() {
    worker.sync();
    EXPECT_EQ(worker.model, trainer);
  }
  static std::vector<Buffer> payloads_in(Store& where) {
    std::vector<Buffer> found;
    for (const ObjectInfo& object : where.list("data", Deadline())) {
      found.push_back(where.get(object.key, {0, object.bytes}, Deadline()).value());
    }
    return found;
  }

  using Names = std::vector<std::string>;
  std::shared_ptr<Tracker> tracker = std::make_shared<Tracker>(2);
  Worker worker{*this, trainer};
};

TEST_F(Tracking, GivesTheSnapshotsVeryBytesAcrossAnyNumberOfSteps) {
  const std::shared_ptr<Store> other = make_memory_store("the snapshot's");
  const std::unique_ptr<Publisher> with_snapshot = make_publisher({}, other);
  with_snapshot->publish(*trainer.open());
  for (const auto& [steps, share] : {std::pair(1, 0.01), {0, 0.0}, {7, 0.02}, {3, 0.6}, {1, 1.0}}) {
    for (int step = 0; step < steps; ++step) tracked_step(share);
    publish();
    with_snapshot->publish(*trainer.open());
    EXPECT_EQ(tracker->missed(), Names());
    EXPECT_EQ(tracker->bytes(), 0);
  }
  EXPECT_EQ(payloads_in(*store), payloads_in(*other));
}

TEST_F(Tracking, ForgetsAChangeThatIsTakenBack) {
  tracked_step();
  EXPECT_GT(tracker->bytes(), 0);
  tracker->cast(*versions.at(0).open(), *trainer.open());
  EXPECT_EQ(tracker->bytes(), 0);
  EXPECT_EQ(publish().changed, 0);
}

TEST_F(Tracking, AWriteThatGoesAroundItSendsThatTensorWhole) {
  for (int round = 0; round < 3; ++round) {
    tracked_step();
    if (round < 2) trainer["b"].bytes[7] ^= 0x10;
    tracked_step();
    const Report report = publish();
    EXPECT_EQ(tracker->missed(), round < 2 ? Names{"b"} : Names());
    EXPECT_FALSE(report.full);
    EXPECT_NEAR(report.bytes, round < 2 ? kAnchorBytes / 4.0 : 0, kAnchorBytes / 10.0);
    expect_worker_in_step();
  }
}

TEST_F(Tracking, AFailedPublishLosesNoChange) {
  for (const bool is_async : {false, true}) {
    tracked_step();
    uplink->before = HookedStore::fail_once("create", "manifests/");
    if (is_async) {
      const std::shared_ptr<PendingPublish> pending = publisher->publish_async(*trainer.open());
      tracked_step(0.05);
      EXPECT_FAILS(StoreError, "injected", pending->result());
    } else {
      EXPECT_FAILS(StoreError, "injected", publish());
    }
    tracked_step();
    EXPECT_LT(publish().bytes, kAnchorBytes / 8);
    EXPECT_EQ(tracker->missed(), Names());
    expect_worker_in_step();
  }
}

TEST_F(Tracking, AnchorsAreReadBeforeABackgroundPublishReturns) {
  std::vector<std::shared_ptr<PendingPublish>> pending;
  for (int step = 0; step < 12; ++step) {
    tracked_step(0.5);
    pending.push_back(publisher->publish_async(*trainer.open()));
  }
  std::uint64_t anchor_bytes = 0;
  for (const auto& one : pending) anchor_bytes += one->result().anchor_bytes;
  EXPECT_GT(anchor_bytes, kAnchorBytes);
  EXPECT_TRUE(audit().problems.empty());
  expect_worker_in_step();
}

TEST_F(Tracking, ServesOnePublisherAtATimeAndSurvivesARestart) {
  EXPECT_FAILS(std::invalid_argument, "another publisher",
               make_publisher({.resume = true, .tracker = tracker}));
  tracked_step();
  publisher->close();
  publisher = make_publisher({.resume = true, .tracker = tracker});
  for (int step = 0; step < 2; ++step) {
    tracked_step();
    EXPECT_LT(publish().bytes, kAnchorBytes / 10);
    expect_worker_in_step();
  }
}

TEST_F(Tracking, ACastOfTheWrongTensorsWritesNothing) {
  Model master = stranger();
  master.add("e", DType::kF32, {4}, random);
  EXPECT_FAILS(MismatchError, "tensor 'e'", tracker->cast(*master.open(), *trainer.open()));
  EXPECT_EQ(trainer, versions.at(0));
}

TEST_F(Tracking, EachRankTracksItsOwnAndAllLearnOfAMiss) {
  Ranks ranks(3);
  Model next = trainer;
  next.train(random);
  Model model = trainer;
  ranks.run([&](int rank) {
    const auto mine = std::make_shared<Tracker>();
    const std::shared_ptr<Target> shards = open_arrays(slice_of(model, rank, 3, 0));
    Publisher shared(
        store, {.resume = true, .runtime = runtime, .group = ranks.group(rank), .tracker = mine});
    shared.publish(*shards);
    mine->cast(*open_arrays(slice_of(next, rank, 3, 0)), *shards);
    if (rank == 0) model["c"].bytes[0] ^= 1;
    EXPECT_LT(shared.publish(*shards).bytes, kAnchorBytes / 2);
    EXPECT_EQ(mine->missed(), Names{"c"});
  });
  next["c"].bytes[0] ^= 1;
  worker.sync();
  EXPECT_EQ(worker.model, next);
}

}  // namespace
}  // namespace sparsesync::test
