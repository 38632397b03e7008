#include <gtest/gtest.h>

#include "support/placed_stream.h"
#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

// Weights of a user's own, which can only be patched.
class CountedWeights final : public Target {
 public:
  explicit CountedWeights(Model& model) : arrays_(model.open()) {}

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return arrays_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    ++reads;
    return arrays_->read(shard, box, scratch);
  }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return arrays_->write(patches, direction);
  }

  mutable std::atomic<int> reads = 0;

 private:
  std::shared_ptr<Target> arrays_;
};

using CatchingUp = StreamFixture;

// Decoding needs the live values, so a commit that reads none decodes nothing.
TEST_F(CatchingUp, PastThePatchBudgetACommitStillDecodesNothing) {
  publish();
  for (const int behind : {1, 3, 50}) {
    Model held = trainer;
    const auto weights = std::make_shared<CountedWeights>(held);
    train_and_publish(behind);
    Subscriber subscriber(store, weights, {.patch_bytes = 100});
    const std::shared_ptr<Update> update = subscriber.prepare();
    weights->reads = 0;
    update->commit();
    EXPECT_EQ(weights->reads, 0) << behind;
    EXPECT_EQ(held, trainer);
    EXPECT_FALSE(update->info().undoable);
  }
}

TEST_F(CatchingUp, ASpilledPatchReachesTheHostAndADeviceAtAnyDensity) {
  publish();
  for (const double share : {0.01, 0.2, 1.0}) {
    PlacedWorker on_host(store, trainer, kOnHost, {.patch_bytes = 0});
    PlacedWorker on_device(store, trainer, kOnDevice, {.patch_bytes = 0});
    train_and_publish(2, share);
    for (PlacedWorker* worker : {&on_host, &on_device}) {
      worker->subscriber.sync();
      EXPECT_EQ(worker->holds(), trainer) << share;
    }
  }
}

TEST_F(CatchingUp, WithNoRoomToSpillTheCommitDecodesAgain) {
  trainer = Model();
  trainer.add("w", DType::kU8, {28 << 20}, random);
  std::ranges::fill(trainer["w"].bytes, 0);
  publish();
  Model held = trainer;
  const auto weights = std::make_shared<CountedWeights>(held);
  write_file(folder / "file", "");
  Subscriber subscriber(store, weights, {.cache_dir = folder / "file/below", .patch_bytes = 0});
  subscriber.sync();
  std::ranges::fill(trainer["w"].bytes, 1);
  publish();
  const std::shared_ptr<Update> update = subscriber.prepare();
  weights->reads = 0;
  update->commit();
  EXPECT_GT(weights->reads, 0);
  EXPECT_TRUE(held == trainer);
}

// Counts what its rank receives, as a transport that has an all-to-all would deliver it.
class MeteredGroup final : public Group {
 public:
  explicit MeteredGroup(std::shared_ptr<Group> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  std::vector<Buffer> all_gather(Buffer /*message*/, const Deadline& /*deadline*/) override {
    throw std::logic_error("the library is to call all_to_all");
  }
  std::vector<Buffer> all_to_all(std::vector<Buffer> messages, const Deadline& deadline) override {
    messages = inner_->all_to_all(std::move(messages), deadline);
    for (const Buffer& message : messages) received_bytes += message.size();
    return messages;
  }

  std::uint64_t received_bytes = 0;

 private:
  std::shared_ptr<Group> inner_;
};

TEST(ManyRanks, WhatOneReceivesDoesNotGrowWithRanksTimesTensors) {
  Random random(1);
  Model model;
  for (int i = 0; i < 640; ++i) model.add(fmt::format("w{}", i), DType::kBF16, {16, 4}, random);
  const auto most_received = [&](int size) {
    const std::shared_ptr<Store> store = make_memory_store("the store");
    std::vector<std::uint64_t> received(static_cast<std::size_t>(size));
    run_ranks(size, [&](const std::shared_ptr<Group>& inner) {
      const auto group = std::make_shared<MeteredGroup>(inner);
      const std::shared_ptr<Target> share = open_arrays(slice_of(model, group->rank(), size, 0));
      Publisher publisher(store, {.group = group, .split = 2});
      publisher.publish(*share);
      publisher.publish(*share);
      received[static_cast<std::size_t>(group->rank())] = group->received_bytes;
    });
    return std::ranges::max(received);
  };
  EXPECT_LT(most_received(16), 1.3 * most_received(2));
}

}  // namespace
}  // namespace sparsesync::test
