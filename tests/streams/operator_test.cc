#include <future>

#include "sparsesync/mirror.h"
#include "sparsesync/stream.h"
#include "status/health.h"
#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

class Operator : public StreamFixture {
 protected:
  void publish_each(Seconds interval, int steps) {
    for (int step = 0; step < steps; ++step) {
      runtime->sleep(interval);
      train_and_publish();
    }
  }
  WorkerState worker_at(std::uint64_t version, std::uint64_t stride = 1) {
    return {.version = version, .digest = digest(*versions.at(version).open()), .stride = stride};
  }
  Health assess(std::vector<WorkerState> workers = {}) {
    return check.assess([&] { return workers; }, Seconds(10), Deadline({}, runtime));
  }

  std::shared_ptr<HookedStore> link = std::make_shared<HookedStore>(store);
  HealthCheck check{link, std::nullopt};
};

TEST_F(Operator, ATrainerIsLateAfterFiveOfItsUsualStepsThoughOneWasLong) {
  publish_each(Seconds(60), 5);
  publish_each(Seconds(9000), 1);
  runtime->sleep(Seconds(290));
  EXPECT_EQ(assess().problem, "");
  runtime->sleep(Seconds(20));
  EXPECT_NE(assess().problem.find("since version 5"), std::string::npos);
}

TEST_F(Operator, AWorkerIsStuckOnlyIfAVersionThatItWantsIsOld) {
  publish_each(Seconds(60), 31);
  const Health health =
      assess({worker_at(26), worker_at(22), worker_at(2), worker_at(20, 10), worker_at(2, 0)});
  std::vector<bool> is_stuck;
  for (const WorkerHealth& worker : health.workers) is_stuck.push_back(!worker.problem.empty());
  EXPECT_EQ(is_stuck, (std::vector{false, true, true, false, false}));
  EXPECT_EQ(health.workers[2].lag, 28);
  EXPECT_NEAR(health.workers[2].lag_seconds.value_or(0), 27 * 60, 1);
}

TEST_F(Operator, NoWorkerIsBlamedForWhatCameWhileAnotherWasSlowToAnswer) {
  publish_each(Seconds(1), 10);
  const auto ask = [&] {
    const WorkerState quick = worker_at(9);
    publish_each(Seconds(1), 20);
    return std::vector{quick, worker_at(29), worker_at(1)};
  };
  const Health health = check.assess(ask, Seconds(10), Deadline({}, runtime));
  EXPECT_EQ(health.stream.value().newest->version, 29);
  EXPECT_EQ(health.workers[0].lag, 0);
  EXPECT_EQ(health.workers[1].lag, 0);
  ASSERT_EQ(health.problems().size(), 1);
  EXPECT_NE(health.problems()[0].find("stuck at version 1:"), std::string::npos);
}

TEST_F(Operator, ASecondLookReadsOnlyWhatIsNew) {
  publish_each(Seconds(1), 30);
  assess({worker_at(3)});
  publish_each(Seconds(1), 1);
  link->requests = 0;
  EXPECT_EQ(assess({worker_at(3)}).workers[0].lag, 27);
  EXPECT_LE(link->requests, 5);
}

TEST_F(Operator, AFrozenStoreHoldsUpAShortWaitOnlyBriefly) {
  publish();
  Worker worker(*this, stranger());
  worker.sync();
  worker.link->before = [](const Call& call) {
    call.deadline.for_waiting().sleep(Seconds(1e6), "frozen");
  };
  const Seconds start = runtime->now();
  EXPECT_FAILS(StoreError, "frozen", worker.subscriber.prepare({.wait = Seconds(1)}));
  EXPECT_LT(runtime->now() - start, Seconds(25));
  EXPECT_EQ(worker.subscriber.version(), 0);
}

TEST_F(Operator, AStreamAndAMirrorAgreeOnWhatDiffers) {
  publish({.metadata = R"({"step": 4})"});
  train_and_publish();
  Stream stream(store);
  Mirror mirror(store, folder / "mirror");
  const std::uint64_t first = stream.find(R"({"step": 4})").value_or(VersionInfo{9}).version;
  EXPECT_EQ(mirror.sync({first}).value_or(UpdateInfo()).kind, UpdateKind::kFull);
  const std::vector<std::string> differing = stream.compare(*open_checkpoint(folder / "mirror"));
  EXPECT_FALSE(differing.empty());
  EXPECT_EQ(mirror.sync().value_or(UpdateInfo()).changed_tensors, differing);
  EXPECT_EQ(Model::load(folder / "mirror"), trainer);
  EXPECT_FALSE(mirror.sync());
}

TEST_F(Operator, ClosingASubscriberEndsAWaitOnAnotherThread) {
  publish();
  Model model = stranger();
  Subscriber subscriber(link, model.open());
  subscriber.sync();
  link->requests = 0;
  auto waiter =
      std::async(std::launch::async, [&] { return subscriber.sync({.wait = Seconds(500)}); });
  while (link->requests == 0) std::this_thread::yield();
  subscriber.close();
  EXPECT_EQ(waiter.get(), nullptr);
  EXPECT_THROW(subscriber.sync(), std::invalid_argument);
}

}  // namespace
}  // namespace sparsesync::test
