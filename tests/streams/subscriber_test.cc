#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

using Names = std::vector<std::string>;
using Subscribing = StreamFixture;

TEST_F(Subscribing, PrepareWritesNothingAndCommitAndUndoAreExact) {
  Worker worker(*this, trainer);
  EXPECT_EQ(worker.subscriber.prepare(), nullptr);
  publish();
  trainer["b"].bytes[6] ^= 1;
  const Report report = publish({.metadata = R"({"step":7})"});
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);

  const std::shared_ptr<Update> update = worker.subscriber.prepare();
  EXPECT_EQ(worker.model, versions[0]);
  EXPECT_EQ(worker.subscriber.version(), 0);
  EXPECT_EQ(update->info().digest, report.digest);
  EXPECT_EQ(update->info().metadata, R"({"step":7})");
  EXPECT_EQ(update->info().changed_tensors, Names{"b"});
  for (int round = 0; round < 2; ++round) {
    update->commit();
    update->commit();
    EXPECT_EQ(worker.model, versions[1]);
    EXPECT_EQ(worker.subscriber.version(), 1);
    update->undo();
    EXPECT_EQ(worker.model, versions[0]);
    EXPECT_EQ(worker.subscriber.version(), 0);
  }
}

TEST_F(Subscribing, FindsItsVersionFromItsOwnWeights) {
  train_and_publish(8);
  Worker worker(*this, versions[5]);
  EXPECT_LT(worker.sync(), 6000);
  EXPECT_EQ(worker.model, trainer);
  EXPECT_EQ(worker.subscriber.sync(), nullptr);
}

TEST_F(Subscribing, InStepItTakesOneDeltaInFiveRequestsAndNeverAnAnchor) {
  publish();
  Worker worker(*this, trainer);
  worker.sync();
  std::uint64_t anchors = 0;
  for (int step = 0; step < 40; ++step) {
    const Report report = train_and_publish(1, 0.2);
    anchors += report.anchor_bytes != 0 ? 1 : 0;
    worker.link->requests = 0;
    EXPECT_LT(worker.sync(), report.bytes + 600);
    EXPECT_EQ(worker.link->requests, 5);
  }
  EXPECT_GE(anchors, 2);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, ItNeverWritesToTheStoreOrListsIt) {
  train_and_publish(3);
  anchor(1);
  Worker worker(*this, stranger());
  worker.link->before = [](const Call& call) { EXPECT_EQ(call.verb, "get"); };
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, WaitsForAVersionOrGoesBackToOneForThatCallOnly) {
  train_and_publish(4);
  Worker worker(*this, trainer);
  worker.sync(1);
  EXPECT_EQ(worker.model, versions[1]);
  worker.sync();
  EXPECT_EQ(worker.subscriber.version(), 3);

  const Seconds start = runtime->now();
  EXPECT_EQ(worker.subscriber.sync({.wait = Seconds(30)}), nullptr);
  EXPECT_NEAR((runtime->now() - start).count(), 30, 0.1);
  EXPECT_FAILS(TimeoutError, "waiting for version 5",
               worker.subscriber.sync({5, {}, {Seconds(2)}}));
  EXPECT_FAILS(TimeoutError, "600 s", worker.subscriber.sync({5}));
  worker.link->before = HookedStore::once(
      "get", "manifests/000000000005", [&] { train_and_publish(3); }, 20);
  worker.sync(5);
  EXPECT_EQ(worker.model, versions[5]);
}

TEST_F(Subscribing, NoticesAndRepairsATensorThatNoDeltaTouchesFetchingLittleElse) {
  train_and_publish(5);
  Worker worker(*this, trainer);
  worker.sync();
  worker.model["d"].bytes[100] ^= 4;
  worker.link->bytes_read = 0;
  const std::shared_ptr<Update> repair = worker.subscriber.prepare();
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);
  EXPECT_EQ(repair->info().changed_tensors, Names{"d"});
  EXPECT_LT(worker.link->bytes_read, kAnchorBytes * 4 / 10);
  repair->commit();
  EXPECT_EQ(worker.model, trainer);
  EXPECT_EQ(worker.subscriber.version(), 4);
}

TEST_F(Subscribing, RepairsWeightsThatWereRewrittenBetweenSyncsInTheSameUpdate) {
  train_and_publish(3);
  Worker worker(*this, trainer);
  worker.sync();
  worker.model["a"].bytes.assign(worker.model["a"].bytes.size(), 0);
  worker.model["b"].bytes = versions[1]["b"].bytes;
  train_and_publish();
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
  EXPECT_EQ(worker.subscriber.version(), 3);
}

TEST_F(Subscribing, ReportsNoVersionWhenItCannotRepairItself) {
  trainer.save(folder / "base.safetensors");
  publisher = make_publisher({.base = folder / "base.safetensors", .upload_base = false});
  Worker worker(*this, trainer);
  train_and_publish();
  worker.sync();
  worker.model["d"].bytes[0] ^= 1;
  EXPECT_FAILS(MismatchError, "'d'", worker.sync());
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);
}

TEST_F(Subscribing, ARewriteBetweenPrepareAndCommitIsRefusedAndThenRepaired) {
  publish();
  Worker worker(*this, trainer);
  trainer["a"].bytes[6] ^= 1;
  trainer["c"].bytes[6] ^= 1;
  publish();
  const std::shared_ptr<Update> update = worker.subscriber.prepare();
  worker.model["c"].bytes[7] ^= 0x40;
  const Model before = worker.model;
  EXPECT_FAILS(MismatchError, "between prepare and commit", update->commit());
  EXPECT_EQ(worker.model, before);
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, NoticesARewriteWhileItWaitsForAFutureVersionOrAcrossAChangeOfNames) {
  publish();
  Worker worker(*this, trainer, {.only = Names{"a"}});
  worker.sync();
  worker.model["a"].bytes[0] ^= 1;
  EXPECT_EQ(worker.subscriber.prepare({9, Seconds(1)}), nullptr);
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);

  worker.sync();
  trainer.add("0 sorts first", DType::kU8, {1}, random);
  publish({.full = true});
  worker.subscriber.prepare();
  EXPECT_EQ(worker.subscriber.version(), 0);
  worker.model["a"].bytes[0] ^= 1;
  worker.subscriber.sync()->undo();
  EXPECT_EQ(worker.subscriber.version(), std::nullopt);
}

TEST_F(Subscribing, ASupersededUpdateIsRefused) {
  publish();
  Worker worker(*this, trainer);
  train_and_publish();
  const std::shared_ptr<Update> first = worker.subscriber.prepare();
  train_and_publish();
  const std::shared_ptr<Update> second = worker.subscriber.sync();
  EXPECT_FAILS(ConflictError, "Prepare again", first->commit());
  train_and_publish();
  worker.sync();
  EXPECT_FAILS(ConflictError, "cannot undo", second->undo());
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, AFirstUpdateIsRefusedOnceALaterPrepareHasSeenOtherWeights) {
  publish();
  Worker worker(*this, trainer);
  const std::shared_ptr<Update> first = worker.subscriber.prepare();
  worker.model["d"].bytes[0] ^= 1;
  worker.subscriber.prepare();
  EXPECT_FAILS(ConflictError, "Prepare again", first->commit());
}

// A target of the caller's own, whose first write fails halfway.
class FailingTarget final : public Target {
 public:
  explicit FailingTarget(Model& model) : inner_(model.open()) {}

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return inner_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return inner_->read(shard, box, scratch);
  }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    if (std::exchange(has_failed_, true)) return inner_->write(patches, direction);
    inner_->write(patches.first((patches.size() + 1) / 2), direction);
    throw StoreError("the device is gone");
  }

 private:
  std::shared_ptr<Target> inner_;
  bool has_failed_ = false;
};

TEST_F(Subscribing, AFailedApplyIsUndoneAndItsChangeIsNotLost) {
  publish();
  Model model = trainer;
  Subscriber subscriber(store, std::make_shared<FailingTarget>(model));
  train_and_publish();
  EXPECT_FAILS(StoreError, "device", subscriber.sync());
  EXPECT_EQ(model, versions[0]);
  train_and_publish();
  EXPECT_EQ(subscriber.sync()->info().version, 2);
  EXPECT_EQ(model, trainer);
}

TEST_F(Subscribing, AnUpdateOverTheBudgetHasNoUndoAndAFailedWriteLeavesNoVersion) {
  train_and_publish(3);
  Model model = stranger();
  Subscriber subscriber(store, std::make_shared<FailingTarget>(model), {.patch_bytes = 1000});
  EXPECT_FAILS(StoreError, "device", subscriber.sync());
  EXPECT_EQ(subscriber.version(), std::nullopt);
  const std::shared_ptr<Update> update = subscriber.sync();
  EXPECT_EQ(model, trainer);
  EXPECT_FALSE(update->info().undoable);
  EXPECT_FAILS(UnsupportedError, "too much to undo", update->undo());
  EXPECT_EQ(subscriber.version(), 2);
}

TEST_F(Subscribing, ADamagedLastByteChangesNothingInADeltaOrInAFullLoad) {
  publisher = make_publisher({.bucket_bytes = 1024});
  train_and_publish(2);
  const auto last_bucket = [&](const char* version) {
    return std::prev(objects(version).end(), 2)->key;
  };
  damage(last_bucket("000000000001-"));
  Worker worker(*this, versions[0]);
  EXPECT_FAILS(CorruptError, last_bucket("000000000001-"), worker.sync());
  EXPECT_EQ(worker.model, versions[0]);

  damage(last_bucket("000000000000-"));
  Worker joiner(*this, stranger(), {.patch_bytes = 0});
  EXPECT_FAILS(CorruptError, last_bucket("000000000000-"), joiner.sync(0));
  EXPECT_EQ(joiner.model, stranger());
}

TEST_F(Subscribing, GoesAroundADamagedDeltaTableOrManifestByWayOfAnAnchor) {
  train_and_publish(5);
  anchor(3);
  for (const std::string& key : {objects("000000000002-")[0].key, objects("000000000002-")[1].key,
                                 objects("000000000003-v")[1].key,
                                 std::string("manifests/000000000002"), std::string("index")}) {
    damage(key);
    Worker worker(*this, versions[1]);
    worker.sync();
    EXPECT_EQ(worker.model, trainer) << key;
    if (key != "manifests/000000000002") damage(key);
  }
}

TEST_F(Subscribing, OutlastsAManifestBeforeItsBucketAndHalfABucket) {
  train_and_publish(2);
  Worker worker(*this, versions[0]);
  int looks = 0;
  worker.link->on_result = [&](const Call& call, std::optional<Buffer>& bytes) {
    if (!call.is("get", "-0.0")) return;
    if (++looks == 1) bytes.reset();
    if (looks == 2) bytes->resize(bytes->size() / 2);
  };
  worker.sync();
  EXPECT_EQ(looks, 3);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, AStoreThatFailsIsTriedFiveTimesAndTheNextCallWorks) {
  publish();
  Worker worker(*this, stranger());
  worker.link->before = [](const Call&) { throw StoreError("the peer answered 500"); };
  EXPECT_FAILS(StoreError, "answered 500", worker.sync());
  EXPECT_EQ(worker.link->requests, 5);
  EXPECT_FAILS(TimeoutError, "answered 500",
               worker.subscriber.sync({{}, Seconds(60), {Seconds(9)}}));
  worker.link->before = nullptr;
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, ASilentPeerEndsAtTheDeadlineAndWhatWasDownloadedIsKept) {
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  Worker worker(*this, stranger());
  worker.link->before = [](const Call& call) {
    if (call.is("get", "-0.3")) call.deadline.sleep(Seconds(1e6), "waiting for the peer");
  };
  const Seconds start = runtime->now();
  EXPECT_FAILS(TimeoutError, "the peer", worker.subscriber.sync({.call = {Seconds(5)}}));
  EXPECT_NEAR((runtime->now() - start).count(), 5, 0.1);
  EXPECT_FAILS(TimeoutError, "600 s", worker.sync());
  worker.link->before = nullptr;
  EXPECT_LT(worker.sync(), kAnchorBytes / 3);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, AWorkerWithTheBaseDownloadsNoAnchor) {
  trainer.save(folder / "base.safetensors");
  publisher = make_publisher({.base = folder / "base.safetensors"});
  train_and_publish(2);
  Worker worker(*this, stranger(), {.base = folder / "base.safetensors"});
  EXPECT_LT(worker.sync(), 6000);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Subscribing, WithoutAnAnchorAWorkerNeedsTheRightBase) {
  trainer.save(folder / "base.safetensors");
  stranger().save(folder / "wrong.safetensors");
  publisher = make_publisher({.base = folder / "base.safetensors", .upload_base = false});
  train_and_publish(2);
  EXPECT_LT(uplink->bytes_written, 6000);
  EXPECT_FAILS(MismatchError, "as the base", expect_joiner_reaches(2));
  EXPECT_FAILS(MismatchError, "wrong base",
               expect_joiner_reaches(2, {.base = folder / "wrong.safetensors"}));
  expect_joiner_reaches(2, {.base = folder / "base.safetensors"});
}

TEST_F(Subscribing, ALaggingReplicaDoesNotTakeItBack) {
  train_and_publish(4);
  Worker worker(*this, trainer);
  worker.sync();
  worker.link->on_result = [](const Call& call, std::optional<Buffer>& bytes) {
    if (call.is("get", "000000000003") || call.is("get", "000000000002")) bytes.reset();
  };
  EXPECT_EQ(worker.subscriber.sync(), nullptr);
  EXPECT_EQ(worker.subscriber.version(), 3);
}

TEST_F(Subscribing, FollowsANewRunAtTheLocationOfADeletedOne) {
  Worker worker(*this, trainer);
  for (const int length : {3, 3, 1, 6}) {
    delete_stream();
    publisher.reset();
    train_and_publish(length);
    worker.sync();
    EXPECT_EQ(worker.subscriber.version(), length - 1);
    EXPECT_EQ(worker.model, trainer);
  }
}

TEST_F(Subscribing, ASubsetMustBeAskedForAndThenCostsOnlyItself) {
  train_and_publish(3);
  Model part = stranger();
  std::erase_if(part.tensors(), [](const auto& entry) { return entry.first != "a"; });
  part.add("extra", DType::kU8, {3}, random);
  EXPECT_FAILS(MismatchError, "Only in the worker: 'extra'", Worker(*this, part).sync());
  EXPECT_FAILS(MismatchError, "'extra'", Worker(*this, part, {.only = Names{"extra"}}).sync());
  Worker worker(*this, part, {.only = Names{"a"}});
  EXPECT_LT(worker.sync(), kAnchorBytes * 4 / 10);
  EXPECT_TRUE(worker.model["a"] == trainer["a"]);
  EXPECT_TRUE(worker.model["extra"] == part["extra"]);
}

TEST_F(Subscribing, ManySmallTensorsTakeNoRequestEach) {
  trainer = Model();
  for (int i = 0; i < 20'000; ++i) trainer.add("w" + std::to_string(i), DType::kBF16, {32}, random);
  publish();
  Worker worker(*this, trainer);
  worker.sync();
  uplink->requests = worker.link->requests = 0;
  train_and_publish(1, 0.05);
  worker.sync();
  const std::size_t buckets = objects("000001-v").size() - 1;
  EXPECT_EQ(buckets, 3);
  EXPECT_EQ(uplink->requests, 8 + buckets);
  EXPECT_EQ(worker.link->requests, 4 + buckets);
  EXPECT_TRUE(worker.model == trainer);
}

}  // namespace
}  // namespace sparsesync::test
