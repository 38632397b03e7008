#include <future>

#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

// Tells of each read of the weights.
class WatchedWeights final : public Target {
 public:
  WatchedWeights(Model& model, std::function<void(std::size_t shard, const Box&)> on_read)
      : inner_(model.open()), on_read_(std::move(on_read)) {}

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return inner_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    on_read_(shard, box);
    return inner_->read(shard, box, scratch);
  }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return inner_->write(patches, direction);
  }

 private:
  std::shared_ptr<Target> inner_;
  std::function<void(std::size_t, const Box&)> on_read_;
};

// Something that one stage does, and that another waits for.
class Event {
 public:
  void happen() {
    std::call_once(once_, [&] { promise_.set_value(); });
  }
  [[nodiscard]] bool wait() const {
    return future_.wait_for(std::chrono::minutes(1)) == std::future_status::ready;
  }

 private:
  std::once_flag once_;
  std::promise<void> promise_;
  std::shared_future<void> future_ = promise_.get_future();
};

class Pipeline : public StreamFixture {
 protected:
  static constexpr std::int64_t kRows = 2304;

  Pipeline() { uplink->lanes = 3; }

  // Two waves of work, in one tensor. Its values repeat, since drawing them is slow.
  void use_large_model() {
    Model row;
    const Buffer bytes = row.add("w", DType::kBF16, {4096}, random)["w"].bytes;
    trainer = Model();
    Tensor& tensor = trainer.tensors()["w"] = {DType::kBF16, {kRows, 4096}};
    for (std::int64_t i = 0; i < kRows; ++i) {
      tensor.bytes.insert(tensor.bytes.end(), bytes.begin(), bytes.end());
    }
  }
  void change_every(std::size_t bytes) {
    Buffer& cells = trainer["w"].bytes;
    for (std::size_t i = 0; i < cells.size(); i += bytes) cells[i] ^= 1;
  }
};

TEST_F(Pipeline, ABucketGoesUpWhileTheWeightsAreStillBeingRead) {
  use_large_model();
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  for (const bool is_async : {false, true}) {
    change_every(2000);
    Event uploaded;
    uplink->after = [&](const Call& call) {
      if (call.is("put", "data/")) uploaded.happen();
    };
    WatchedWeights weights(trainer, [&](std::size_t, const Box& box) {
      EXPECT_TRUE(box.offset[0] + box.extent[0] < kRows || uploaded.wait());
    });
    if (is_async) {
      publisher->publish_async(weights)->result();
    } else {
      publisher->publish(weights);
    }
    uplink->after = nullptr;
  }
  Model worker = trainer;
  EXPECT_EQ(Subscriber(store, worker.open()).sync()->info().version, 2);
  EXPECT_TRUE(worker == trainer);
}

TEST_F(Pipeline, ATensorIsDecodedWhileItsLastBucketIsStillOnItsWay) {
  use_large_model();
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  Model worker = trainer;
  const auto link = std::make_shared<HookedStore>(store);
  link->lanes = 3;
  std::optional<Event> decoding;
  Subscriber subscriber(link,
                        std::make_shared<WatchedWeights>(worker, [&](std::size_t, const Box&) {
                          if (decoding) decoding->happen();
                        }));
  subscriber.sync();
  change_every(2000);
  publish();
  const std::size_t buckets = objects("000001-v").size() - 1;
  ASSERT_GT(buckets, 4);
  decoding.emplace();
  bool was_held = false;
  link->before = [&](const Call& call) {
    if (call.key.ends_with("-0." + std::to_string(buckets - 1))) was_held = decoding->wait();
  };
  subscriber.sync();
  EXPECT_TRUE(was_held);
  EXPECT_TRUE(worker == trainer);
}

TEST_F(Pipeline, AFailedBucketStopsTheOthersAndLosesNoChange) {
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  uplink->before = HookedStore::fail_once("put", "-0.2");
  EXPECT_FAILS(StoreError, "injected", train_and_publish(1, 0.2));
  EXPECT_TRUE(objects("000001-v").empty());
  train_and_publish();
  expect_joiner_reaches(1);
}

TEST_F(Pipeline, ATimeoutEndsTheTransfersThatAreUnderWay) {
  runtime = system_runtime();
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  Worker worker(*this, stranger());
  worker.link->lanes = 3;
  std::stop_source stop;
  worker.link->before = [&](const Call& call) {
    if (!call.is("get", "-0.")) return;
    stop.request_stop();
    call.deadline.sleep(Seconds(3600), "stalling");
  };
  EXPECT_FAILS(TimeoutError, "stopped",
               worker.subscriber.sync({.call = {.stop = stop.get_token()}}));
  worker.link->before = nullptr;
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Pipeline, AWorkerGoesAroundADamagedBucketThatItMeetsInMidReplay) {
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  Worker worker(*this, stranger());
  worker.link->lanes = 3;
  worker.sync();
  train_and_publish(3, 0.1);
  anchor(3);
  damage(objects("000002-v")[1].key);
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Pipeline, ADamagedBucketDoesNotHideWhichVersionANewWorkerHolds) {
  publisher = make_publisher({.bucket_bytes = 1024});
  publish();
  Worker worker(*this, trainer);
  train_and_publish(1, 0.1);
  anchor(1);
  damage(objects("000001-v")[1].key);
  const std::shared_ptr<Update> update = worker.subscriber.sync();
  EXPECT_EQ(worker.model, trainer);
  update->undo();
  EXPECT_EQ(worker.subscriber.version(), 0);
  EXPECT_EQ(worker.model, versions.at(0));
}

// A worker waits on another thread while a version is published, and its commit is held back.
class EarlyDecoding : public Pipeline {
 protected:
  void SetUp() override {
    runtime = system_runtime();
    trainer = Model::typical(0, 1024);
    publisher = make_publisher({.bucket_bytes = 1024});
    publish();
    worker = trainer;
    link->lanes = 3;
    subscriber.emplace(link,
                       std::make_shared<WatchedWeights>(worker, [&](std::size_t shard, const Box&) {
                         if (!is_publishing) return;
                         ++reads[shard];
                         if (shard == 1) is_past_first_tensor.happen();
                       }));
    subscriber->sync();
    link->before = [&](const Call& call) {
      if (call.is("get", "-0.0")) is_looking_ahead.happen();
    };
  }

  void start_waiting() {
    update =
        std::async(std::launch::async, [&] { return subscriber->sync({.wait = Seconds(120)}); });
    ASSERT_TRUE(is_looking_ahead.wait());
    is_publishing = true;
  }
  void before_commit(const std::function<void()>& action) {
    uplink->before = HookedStore::once("create", "manifests", [this, action] {
      EXPECT_TRUE(is_past_first_tensor.wait());
      action();
    });
  }

  Model worker;
  std::shared_ptr<HookedStore> link = std::make_shared<HookedStore>(store);
  std::optional<Subscriber> subscriber;
  std::atomic<bool> is_publishing = false;
  std::array<std::atomic<int>, 6> reads{};
  Event is_looking_ahead;
  Event is_past_first_tensor;
  std::future<std::shared_ptr<Update>> update;
};

TEST_F(EarlyDecoding, AWorkerDecodesBeforeTheCommitAndDoesNothingTwice) {
  std::atomic<std::uint64_t> bucket_bytes = 0;
  link->on_result = [&](const Call& call, const std::optional<Buffer>& bytes) {
    if (call.is("get", "data/") && bytes && bytes->size() > 1) bucket_bytes += bytes->size();
  };
  start_waiting();
  before_commit([&] { EXPECT_TRUE(worker == versions[0]); });
  const Seconds start = runtime->now();
  const Report report = train_and_publish();
  EXPECT_GE(update.get()->info().bytes, report.bytes);
  EXPECT_TRUE(worker == trainer);
  // On a machine that is too busy, the first reads go stale and are rightly made again.
  const std::uint64_t passes = runtime->now() - start < Seconds(1) ? 1 : 2;
  EXPECT_LE(reads[0], passes * TileGrid(trainer["a"].shape).count());
  std::uint64_t stored_bytes = 0;
  for (const ObjectInfo& object : objects("000001-v")) stored_bytes += object.bytes;
  EXPECT_EQ(bucket_bytes, stored_bytes);
}

TEST_F(EarlyDecoding, WhatAFailedPublishLeftIsNotUsed) {
  start_waiting();
  before_commit([] { throw StoreError("injected failure"); });
  EXPECT_FAILS(StoreError, "injected", train_and_publish());
  EXPECT_EQ(subscriber->version(), 0);
  trainer.copy_from(versions[0]);
  trainer["a"].bytes[0] ^= 1;
  publish();
  EXPECT_EQ(update.get()->info().changed_tensors, std::vector<std::string>{"a"});
  EXPECT_TRUE(worker == trainer);
}

TEST_F(EarlyDecoding, WeightsThatWereOverwrittenDuringTheWaitAreRepaired) {
  start_waiting();
  worker["a"].bytes[10] ^= 0x40;
  before_commit([] {});
  train_and_publish();
  update.get();
  EXPECT_TRUE(worker == trainer);
}

TEST_F(EarlyDecoding, WeightsThatWereOverwrittenWhileTheCommitStalledAreRepaired) {
  start_waiting();
  before_commit([&] {
    // It gets its turn, although the other thread is in mid-version.
    EXPECT_EQ(subscriber->sync(), nullptr);
    worker["a"].bytes[10] ^= 0x40;
    runtime->sleep(Seconds(1.1));
  });
  train_and_publish();
  update.get();
  EXPECT_TRUE(worker == trainer);
}

TEST_F(EarlyDecoding, ABucketThatCameEarlyAndDamagedIsFetchedAgain) {
  std::atomic<bool> is_first = true;
  link->on_result = [&](const Call& call, std::optional<Buffer>& bytes) {
    if (call.is("get", "-0.1") && bytes && bytes->size() > 1 && is_first.exchange(false)) {
      bytes->back() ^= 1;
    }
  };
  start_waiting();
  uplink->before = HookedStore::once("create", "manifests", [&] {
    while (is_first) std::this_thread::yield();
  });
  train_and_publish();
  update.get();
  EXPECT_TRUE(worker == trainer);
}

TEST(Buckets, FollowTheSizeOfTheDelta) {
  Random random(1);
  const Schema schema = Schema::of(Model().add("w", DType::kU8, {8}, random).open()->shards());
  const Buffer payload(5000);
  const auto sizes_for = [&](std::uint64_t delta_bytes) {
    std::vector<std::uint64_t> sizes;
    BucketBuilder builder(schema, 0, kGrowingBuckets,
                          [&](const Buffer& bucket) { sizes.push_back(bucket.size()); });
    const Part part{0, whole_box(schema.cells(0))};
    for (std::uint64_t i = 0; i < delta_bytes / payload.size(); ++i)
      builder.add(part, i, payload, 1);
    builder.finish();
    return sizes;
  };
  EXPECT_EQ(sizes_for(100'000).size(), 1);
  const std::vector<std::uint64_t> small = sizes_for(5'000'000);
  EXPECT_EQ(small.size(), 16);
  EXPECT_LE(std::ranges::max(small), 600'000);
  const std::vector<std::uint64_t> large = sizes_for(200'000'000);
  EXPECT_LE(large.size(), 60);
  EXPECT_LE(std::ranges::max(large), 8 * limits::kMiB);
}

}  // namespace
}  // namespace sparsesync::test
