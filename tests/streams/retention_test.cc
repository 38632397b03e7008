#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

using Retention = StreamFixture;

TEST_F(Retention, GcKeepsExactlyTheNewestVersionsAndTheyCanBeRebuilt) {
  train_and_publish(10);
  EXPECT_EQ(gc(100).objects, 0);
  EXPECT_EQ(gc(3).oldest, 7);
  EXPECT_EQ(gc(3).objects, 0);
  EXPECT_EQ(gc(5).objects, 0);
  for (const std::uint64_t version : {7, 8, 9}) expect_joiner_reaches(version);
  EXPECT_FAILS(NotFoundError, "retention removed", expect_joiner_reaches(6));
  const AuditFindings found = audit();
  EXPECT_EQ(found.oldest, 7);
  EXPECT_EQ(found.rebuilt, 3);
  EXPECT_TRUE(found.problems.empty());
}

TEST_F(Retention, AWorkerOneBehindTheOldestVersionStillTakesOnlyItsDelta) {
  train_and_publish(5);
  gc(1);
  Worker worker(*this, versions[3]);
  EXPECT_LT(worker.sync(), 4000);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Retention, AReaderWhoseChainIsCollectedAtAnyRequestMovesToANewerOne) {
  train_and_publish(4);
  for (int request = 0; request < 16; ++request) {
    train_and_publish(3);
    Worker worker(*this, stranger());
    worker.link->before = HookedStore::once(
        "get", "",
        [&] {
          train_and_publish(2);
          gc(1);
        },
        request);
    worker.sync();
    EXPECT_EQ(worker.model, versions.at(worker.subscriber.version().value()));
  }
}

TEST_F(Retention, GcThatDiesAtAnyRequestLosesNothingThatItWasToKeep) {
  bool has_finished = false;
  for (int request = 0; !has_finished; ++request) {
    delete_stream();
    publisher.reset();
    train_and_publish(4);
    const auto link = std::make_shared<HookedStore>(store);
    link->before = [&](const Call&) {
      if (std::cmp_greater(link->requests.load(), request)) throw std::runtime_error("killed");
    };
    has_finished = !fails<std::runtime_error>("killed", [&] { gc(2, link); });
    expect_joiner_reaches(2);
    EXPECT_TRUE(audit().problems.empty());
    gc(2);
    EXPECT_TRUE(objects("000000000001-").empty() && objects("000000000000-").empty()) << request;
  }
}

TEST_F(Retention, GcMendsADamagedAnchorBeforeItReliesOnIt) {
  train_and_publish(4);
  anchor(3);
  damage(objects("000000000003-a")[0].key);
  EXPECT_EQ(audit().problems.size(), 1);
  EXPECT_GT(gc(1).anchor_bytes, kAnchorBytes);
  expect_joiner_reaches(3);
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(Retention, APublisherReliesOnAnothersAnchorOnlyIfItIsWholeAndSound) {
  publisher = make_publisher({.keep = 1});
  train_and_publish(3);
  anchor(2);
  store->remove(objects("000000000002-a")[0].key, Deadline());
  train_and_publish();
  anchor(3);
  damage(objects("000000000003-a")[0].key);
  train_and_publish();
  expect_joiner_reaches(0);
  anchor(4);
  train_and_publish();
  EXPECT_EQ(audit().oldest, 4);
}

TEST_F(Retention, FiveHundredVersionsAndTenKilledPublishesStayBounded) {
  const PublisherOptions options{.resume = true, .keep = 5, .bucket_bytes = 1024};
  publisher = make_publisher(options);
  std::uint64_t most_bytes = 0;
  std::size_t most_objects = 0;
  for (int version = 0; version < 500; ++version) {
    if (version % 50 == 25) {
      uplink->before = [puts = 0](const Call& call) mutable {
        if ((puts += call.verb == "put" ? 1 : 0) > 2) throw StoreError("killed");
      };
      EXPECT_FAILS(StoreError, "killed", train_and_publish(1, 0.05));
      uplink->before = nullptr;
      publisher = make_publisher(options);
    }
    train_and_publish(1, 0.05);
    std::uint64_t bytes = 0;
    for (const ObjectInfo& object : objects()) bytes += object.bytes;
    most_bytes = std::max(most_bytes, bytes);
    most_objects = std::max(most_objects, objects().size());
    std::set<std::string> attempts;
    for (const ObjectInfo& object : objects(std::to_string(version) + "-v")) {
      if (std::stoi(object.key.substr(5)) == version) attempts.insert(object.key.substr(0, 35));
    }
    EXPECT_EQ(attempts.size(), 1);
  }
  // Two anchors, the deltas that cost as much as one, and those that are kept.
  EXPECT_LT(most_bytes, 4 * kAnchorBytes);
  EXPECT_LT(most_objects, 250);
  for (std::uint64_t version = 495; version < 500; ++version) expect_joiner_reaches(version);
}

TEST_F(Retention, AnAnchorAddedBesideALivePublisherServesJoinersAndPutsOffTheNext) {
  train_and_publish(9, 0.2);
  const auto link = std::make_shared<HookedStore>(store);
  link->before = HookedStore::once("put", "-a", [&] { train_and_publish(2, 0.2); });
  EXPECT_GT(anchor(8, link), kAnchorBytes);
  EXPECT_EQ(anchor(8), 0);
  train_and_publish(8, 0.2);
  EXPECT_EQ(store->list("anchors", Deadline()).size(), 1);
  Worker joiner(*this, stranger());
  joiner.link->before = [](const Call& call) {
    EXPECT_FALSE(call.is("get", "000000000000-v") && call.is("get", "-0."));
  };
  joiner.sync();
  EXPECT_EQ(joiner.model, trainer);
}

TEST_F(Retention, AnAnchorOfAVersionThatIsCollectedMeanwhileIsAnErrorAndIsCollectedToo) {
  train_and_publish(4);
  const auto link = std::make_shared<HookedStore>(store);
  link->before = HookedStore::once("create", "anchors", [&] { gc(1); });
  EXPECT_FAILS(NotFoundError, "while its anchor was written", anchor(1, link));
  EXPECT_TRUE(audit().problems.empty());
  gc(1);
  EXPECT_EQ(store->list("anchors", Deadline()).size(), 1);
}

TEST_F(Retention, FailedUpkeepIsAWarningAndNotAFailedPublish) {
  publish();
  uplink->before = HookedStore::fail_once("put", "index");
  EXPECT_EQ(train_and_publish().warning, "injected failure");
  expect_joiner_reaches(1);
}

TEST_F(Retention, VerifyNamesAnyObjectThatIsDamagedOrMissing) {
  write_file(folder / "config.json", "{}");
  publish({.side_files = folder.path()});
  train_and_publish(3);
  anchor(2);
  for (const char* part : {"data", "meta", "anchors"}) {
    for (const ObjectInfo& object : store->list(part, Deadline())) {
      damage(object.key);
      const AuditFindings found = audit();
      ASSERT_FALSE(found.problems.empty()) << object.key;
      EXPECT_NE(found.problems[0].find(object.key), std::string::npos) << found.problems[0];
      damage(object.key);
    }
  }
  EXPECT_TRUE(audit().problems.empty());
  store->remove("manifests/000000000001", Deadline());
  EXPECT_EQ(audit().problems.size(), 1);
}

}  // namespace
}  // namespace sparsesync::test
