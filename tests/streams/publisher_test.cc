#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

using Publishing = StreamFixture;

TEST_F(Publishing, WhicheverRequestFailsTheNextVersionCarriesTheChange) {
  publish();
  Worker worker(*this, trainer);
  int failures = 0;
  for (const bool takes_effect : {false, true}) {
    for (int request = 0; request < 9; ++request) {
      int left = request;
      (takes_effect ? uplink->after : uplink->before) = [&](const Call&) {
        if (left-- == 0) throw StoreError("injected failure");
      };
      trainer["a"].bytes[6] += 1;
      try {
        publish();
      } catch (const StoreError&) {
        ++failures;
      }
      uplink->before = uplink->after = nullptr;
      trainer["a"].bytes[14] += 1;
      uplink->bytes_read = 0;
      const Report report = publish();
      EXPECT_LT(report.bytes + uplink->bytes_read, 4000);
      worker.sync();
      EXPECT_EQ(worker.subscriber.version(), report.version);
      EXPECT_EQ(worker.model, trainer);
    }
  }
  EXPECT_GE(failures, 10);
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(Publishing, UnchangedWeightsStillMakeAVersionAndAnAnchorHoldsFrozenTensors) {
  train_and_publish(2);
  const Report report = publish();
  EXPECT_EQ(report.version, 2);
  EXPECT_EQ(report.changed, 0);
  EXPECT_TRUE(publish({.full = true}).full);
  gc(1);
  expect_joiner_reaches(3);
}

TEST_F(Publishing, AnAnchorTakesUnderSeventyPercentOfBF16) {
  trainer = Model::typical(0, 1024);
  const Report report = publish();
  EXPECT_LT(report.bytes, report.dense_bytes * 7 / 10);
}

TEST_F(Publishing, AnyShareOfChangesRoundTripsAndNeverCostsMoreThanDense) {
  publish();
  Worker worker(*this, trainer);
  for (const double share : {1e-9, 0.01, 0.4, 1.0}) {
    const Report report = train_and_publish(1, share);
    EXPECT_NEAR(static_cast<double>(report.changed) / report.elements, share * 0.75, 0.01);
    worker.sync();
    EXPECT_EQ(worker.model, trainer);
  }
  for (auto& entry : trainer.tensors())
    entry.second.bytes = random_bytes(entry.second.bytes.size(), random);
  const Report report = publish();
  EXPECT_LT(report.bytes, report.dense_bytes + 800);
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Publishing, ALiveStreamIsNotTakenOverByMistake) {
  publish();
  EXPECT_FAILS(ConflictError, "Pass resume", make_publisher());
  EXPECT_EQ(train_and_publish().version, 1);
}

TEST_F(Publishing, OfTwoThatStartAtOnceTheFirstToCommitGoesOn) {
  const std::unique_ptr<Publisher> rival = make_publisher();
  publish();
  const std::size_t committed = objects().size();
  Model other = stranger();
  EXPECT_FAILS(ConflictError, "committed version 0", rival->publish(*other.open()));
  EXPECT_FAILS(ConflictError, "committed version 0", rival->publish(*other.open()));
  EXPECT_EQ(objects().size(), committed);
  train_and_publish();
  expect_joiner_reaches(1);
}

TEST_F(Publishing, ResumingFromTheNewestVersionDownloadsNoWeightsAndFencesForGood) {
  train_and_publish(3);
  const std::unique_ptr<Publisher> earlier = std::move(publisher);
  uplink->bytes_read = 0;
  publisher = make_publisher({.resume = true});
  EXPECT_FAILS(ConflictError, "resumed", earlier->publish(*trainer.open()));
  EXPECT_EQ(publish().changed, 0);
  EXPECT_LT(train_and_publish().bytes, 2000);
  EXPECT_LT(uplink->bytes_read, 6000);
  EXPECT_FAILS(ConflictError, "resumed", earlier->publish(*trainer.open(), {.full = true}));
  expect_joiner_reaches(4);
}

TEST_F(Publishing, ResumingWithTheNewestCheckpointAsBaseDownloadsNoWeights) {
  train_and_publish(3);
  trainer.save(folder / "newest.safetensors");
  uplink->bytes_read = 0;
  publisher = make_publisher({.base = folder / "newest.safetensors", .resume = true});
  EXPECT_LT(train_and_publish().bytes, 2000);
  EXPECT_LT(uplink->bytes_read, 6000);
  expect_joiner_reaches(3);
}

TEST_F(Publishing, AfterResumingFromAnOlderCheckpointWorkersAtAnyVersionFollow) {
  train_and_publish(6);
  trainer = versions[2];
  publisher = make_publisher({.resume = true});
  const Report report = train_and_publish();
  EXPECT_EQ(report.version, 6);
  EXPECT_LT(report.bytes, 5000);
  for (std::uint64_t version = 0; version < 6; ++version) {
    Worker worker(*this, versions[version]);
    worker.sync();
    EXPECT_EQ(worker.model, trainer);
  }
}

TEST_F(Publishing, ResumingWhereTheOldWeightsCannotBeRebuiltSendsAnAnchor) {
  train_and_publish(2);
  store->remove(objects("000000000000-")[0].key, Deadline());
  publisher = make_publisher({.resume = true});
  EXPECT_TRUE(train_and_publish().full);
  expect_joiner_reaches(2);
}

TEST_F(Publishing, APublisherThatWakesAfterItsSuccessorsVersionsWereCollectedCommitsNothing) {
  train_and_publish(2);
  const std::unique_ptr<Publisher> stalled = std::move(publisher);
  uplink->before = HookedStore::once("create", "manifests", [&] {
    publisher = make_publisher({.resume = true}, store);
    train_and_publish(5);
    gc(1);
  });
  Model other = stranger();
  EXPECT_FAILS(ConflictError, "committed version 2", stalled->publish(*other.open()));
  EXPECT_TRUE(objects("000000000002-").empty());
  expect_joiner_reaches(6);
}

TEST_F(Publishing, ASuccessorBuildsOnItsPredecessorsLastMomentCommit) {
  train_and_publish(2);
  std::unique_ptr<Publisher> successor;
  uplink->before = HookedStore::once("create", "manifests",
                                     [&] { successor = make_publisher({.resume = true}, store); });
  EXPECT_EQ(train_and_publish().version, 2);
  EXPECT_FAILS(ConflictError, "resumed", train_and_publish());
  publisher = std::move(successor);
  EXPECT_EQ(train_and_publish().version, 3);
  expect_joiner_reaches(2);
  expect_joiner_reaches(3);
}

TEST_F(Publishing, OneThatResumedFromAStaleViewCatchesUpInItsFirstPublish) {
  train_and_publish(9);
  uplink->on_result = [](const Call& call, std::optional<Buffer>& bytes) {
    if (call.key == "index" || (call.is("get", "manifests") && call.key.back() != '0'))
      bytes.reset();
  };
  publisher = make_publisher({.resume = true});
  uplink->on_result = nullptr;
  EXPECT_EQ(train_and_publish().version, 9);
  expect_joiner_reaches(9);
}

TEST_F(Publishing, APublisherOfADeletedRunWritesNothingThereAgain) {
  train_and_publish(2);
  const std::unique_ptr<Publisher> earlier = std::move(publisher);
  delete_stream();
  EXPECT_FAILS(NotFoundError, "deleted", earlier->publish(*trainer.open()));
  EXPECT_TRUE(objects().empty());
  train_and_publish(2);
  EXPECT_FAILS(ConflictError, "another run", earlier->publish(*trainer.open()));
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(Publishing, OtherNamesOrShapesNeedAFullVersionWhichOutlastsAFailure) {
  publish();
  Worker worker(*this, trainer);
  worker.sync();
  trainer["a"].shape = {256, 64};
  EXPECT_FAILS(MismatchError, "full version", publish());
  uplink->before = HookedStore::fail_once("create", "manifests");
  EXPECT_FAILS(StoreError, "injected", publish({.full = true}));
  EXPECT_TRUE(publish().full);
  EXPECT_FALSE(train_and_publish().full);
  EXPECT_FAILS(MismatchError, "'a' is BF16 [64, 256]", worker.sync());
  EXPECT_EQ(worker.subscriber.version(), 0);
  EXPECT_EQ(worker.model, versions[0]);
}

TEST_F(Publishing, AFullVersionMendsADamagedSchema) {
  publish();
  damage(store->list("meta", Deadline())[0].key);
  publisher = make_publisher({.resume = true});
  EXPECT_FAILS(CorruptError, "meta/", publish());
  publish({.full = true});
  expect_joiner_reaches(1);
}

TEST_F(Publishing, SideFilesThatAddUpPastTheLimitAreRefusedBeforeTheCommit) {
  for (int i = 0; i < 1200; ++i)
    write_file(folder / std::to_string(i / 600) / (std::to_string(i) + ".json"), "");
  publish({.side_files = folder / "0"});
  EXPECT_FAILS(UnsupportedError, "1024 files", publish({.side_files = folder / "1"}));
  EXPECT_EQ(publish({.full = true, .side_files = folder / "1"}).version, 1);
  EXPECT_TRUE(audit().problems.empty());
}

// Weights whose last tensor cannot be read, so that the snapshot is left half moved on.
class BrokenSource final : public Source {
 public:
  explicit BrokenSource(Model& model) : inner_(model.open()) {}

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return inner_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    if (shard + 1 == shards().size()) throw StoreError("the disk is gone");
    return inner_->read(shard, box, scratch);
  }

 private:
  std::shared_ptr<Target> inner_;
};

TEST_F(Publishing, AFailureWhileReadingTheWeightsLosesNoChange) {
  publish();
  Worker worker(*this, trainer);
  trainer.train(random);
  BrokenSource broken(trainer);
  EXPECT_FAILS(StoreError, "disk", publisher->publish(broken));
  uplink->bytes_read = 0;
  EXPECT_EQ(train_and_publish().version, 1);
  EXPECT_LT(uplink->bytes_read, 4000);
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Publishing, ASilentStoreEndsAtTheDeadlineAndTheNextPublishWorks) {
  publish();
  uplink->before = [](const Call& call) {
    if (call.verb != "get") call.deadline.sleep(Seconds(1e6), "waiting for the peer");
  };
  trainer.train(random);
  const Seconds start = runtime->now();
  EXPECT_FAILS(TimeoutError, "the peer", publish({.call = {Seconds(5)}}));
  EXPECT_LT(runtime->now() - start, Seconds(6.1));
  uplink->before = nullptr;
  EXPECT_EQ(publish().version, 1);
  expect_joiner_reaches(1);
}

TEST_F(Publishing, AStoreThatIgnoresCreateIfAbsentIsRefusedAtTheStart) {
  uplink->before = [&](const Call& call) {
    if (call.verb == "create") store->remove(call.key, call.deadline);
  };
  EXPECT_FAILS(UnsupportedError, "create-if-absent", make_publisher());
}

TEST_F(Publishing, BadOptionsAreRefusedBeforeAnyoneIsFencedOut) {
  publish();
  EXPECT_FAILS(std::invalid_argument, "keep", make_publisher({.resume = true, .keep = 0}));
  EXPECT_FAILS(std::invalid_argument, "bucket_bytes",
               make_publisher({.resume = true, .bucket_bytes = 1ULL << 31}));
  EXPECT_FAILS(NotFoundError, "absent",
               make_publisher({.base = folder / "absent", .resume = true}));
  Model::typical(0, 3).save(folder / "other");
  EXPECT_FAILS(MismatchError, "own base",
               make_publisher({.base = folder / "other", .resume = true}));
  EXPECT_FAILS(std::invalid_argument, "JSON object", publish({.metadata = "[1]"}));
  EXPECT_FAILS(std::invalid_argument, "limit",
               publish({.metadata = std::string(70'000, ' ') + "{}"}));
  EXPECT_EQ(publish().version, 1);
}

}  // namespace
}  // namespace sparsesync::test
