#include <future>

#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

class Async : public StreamFixture {
 protected:
  void SetUp() override { publish(); }

  // Holds every upload until release().
  void hold_uploads(const HookedStore::Hook& then = nullptr) {
    uplink->before = [then, gate = release_.get_future().share()](const Call& call) {
      gate.wait();
      if (then) then(call);
    };
  }
  void release() { release_.set_value(); }

  std::shared_ptr<PendingPublish> train_and_start(double share = 0.01) {
    trainer.train(random, share);
    return publisher->publish_async(*trainer.open());
  }

 private:
  std::promise<void> release_;
};

TEST_F(Async, TwoVersionsWaitWhileTheTrainerGoesOnAndAThirdBlocks) {
  hold_uploads();
  const std::shared_ptr<PendingPublish> first = train_and_start();
  versions[1] = trainer;
  const std::shared_ptr<PendingPublish> second = train_and_start();
  versions[2] = trainer;
  trainer.copy_from(stranger());
  EXPECT_FALSE(first->done());
  EXPECT_FAILS(TimeoutError, "earlier versions",
               publisher->publish_async(*trainer.open(), {.call = {Seconds(0)}}));
  EXPECT_FAILS(TimeoutError, "the upload", second->result({Seconds(0)}));
  release();
  EXPECT_EQ(second->result().version, 2);
  EXPECT_TRUE(first->done());
  expect_joiner_reaches(1);
  expect_joiner_reaches(2);
}

TEST_F(Async, AFailureReachesTheCallerAndTheNextVersionCarriesBothChanges) {
  hold_uploads(HookedStore::fail_once("put", "data"));
  const std::shared_ptr<PendingPublish> first = train_and_start();
  const std::shared_ptr<PendingPublish> second = train_and_start();
  release();
  EXPECT_FAILS(StoreError, "injected", first->result());
  EXPECT_FAILS(StoreError, "one that failed", second->result());
  uplink->bytes_read = 0;
  EXPECT_EQ(train_and_publish().version, 1);
  EXPECT_LT(uplink->bytes_read, 4000);
  expect_joiner_reaches(1);
}

TEST_F(Async, AFailureThatNobodyAskedAboutIsThrownOnceByTheNextPublishOrByClose) {
  uplink->before = HookedStore::fail_once("put", "data");
  train_and_start();
  EXPECT_FAILS(StoreError, "injected", publish());
  EXPECT_EQ(publish().version, 1);
  uplink->before = HookedStore::fail_once("put", "data");
  train_and_start();
  EXPECT_FAILS(StoreError, "injected", publisher->close());
  publisher->close();
  EXPECT_FAILS(std::invalid_argument, "closed", publish());
}

TEST_F(Async, DestroyingThePublisherFinishesItsUploads) {
  train_and_start();
  versions[1] = trainer;
  publisher.reset();
  expect_joiner_reaches(1);
}

TEST_F(Async, EveryCommittedVersionIsRightThroughRandomFailuresAnchorsAndRetention) {
  publisher = make_publisher({.resume = true, .keep = 1000, .threads = 2});
  uplink->before = uplink->after = [faults = std::make_shared<Random>(2)](const Call&) {
    if ((*faults)() % 100 == 0) throw StoreError("injected failure");
  };
  std::vector<std::pair<std::shared_ptr<PendingPublish>, Model>> started;
  while (started.size() < 100) {
    std::shared_ptr<PendingPublish> pending;
    fails<StoreError>("", [&] { pending = train_and_start(0.2); });
    if (pending) started.emplace_back(pending, trainer);
  }
  std::uint64_t anchors = 0;
  for (const auto& entry : started) {
    fails<StoreError>("", [&] {
      const Report report = entry.first->result();
      versions[report.version] = entry.second;
      anchors += report.anchor_bytes != 0 ? 1 : 0;
    });
  }
  EXPECT_GT(versions.size(), 50);
  EXPECT_GE(anchors, 2);
  Worker worker(*this, stranger());
  for (const auto& [version, model] : versions) {
    worker.sync(version);
    EXPECT_EQ(worker.model, model);
  }
  EXPECT_TRUE(audit().problems.empty());
}

}  // namespace
}  // namespace sparsesync::test
