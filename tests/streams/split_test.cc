#include <gmock/gmock.h>

#include "delta/split.h"
#include "format/keys.h"
#include "support/placed_stream.h"
#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

Model model_to_split(std::uint64_t seed) {
  Random random(seed);
  Model model;
  model.add("down_proj.weight", DType::kBF16, {512, 2048}, random);
  model.add("norm.weight", DType::kBF16, {512}, random);
  model.add("up_proj.weight", DType::kBF16, {2048, 512}, random);
  return model;
}

// As an engine splits it: the last dimension of an output projection, and otherwise the first.
std::vector<Shard> engine_share(Model& model, int rank, int ranks) {
  std::vector<Shard> rows = slice_of(model, rank, ranks, 0);
  return {slice_of(model, rank, ranks, 1).front(), model.shards()[1], rows.back()};
}

Buffer cells_of(const std::vector<Shard>& shards) {
  const std::shared_ptr<Target> share = open_arrays(shards);
  Buffer cells;
  Buffer scratch;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    put_bytes(cells, share->read(shard, share->shards()[shard].box, scratch));
  }
  return cells;
}

class SplitStream : public StreamFixture {
 protected:
  using Share = std::function<std::vector<Shard>(Model&)>;

  // A rank with no group.
  struct Slice {
    Slice(const SplitStream& fixture, Share chosen, Where where = kOnHost,
          SubscriberOptions options = {}, Model start = model_to_split(9))
        : link(std::make_shared<HookedStore>(fixture.store)),
          model(std::move(start)),
          share(std::move(chosen)),
          placed(share(model), where),
          subscriber(link, placed.target(), (options.runtime = fixture.runtime, options)) {}

    bool holds(Model wanted) {
      placed.pull();
      return cells_of(share(model)) == cells_of(share(wanted));
    }

    std::shared_ptr<HookedStore> link;
    Model model;
    Share share;
    Placed placed;
    Subscriber subscriber;
  };

  void SetUp() override { trainer = model_to_split(0); }

  static Share rank_of(int rank, int ranks) {
    return [=](Model& model) { return engine_share(model, rank, ranks); };
  }
  void start(Split split) {
    publisher = make_publisher({.resume = true, .split = std::move(split)});
    publish();
  }
  std::string cuts_key(std::uint64_t version) {
    return keys::cuts(stream_at(store).manifests({}).at(version)->data.attempt);
  }
};

TEST_F(SplitStream, ARankOfAnySplitThatDividesTheCutsDownloadsOnlyItsShare) {
  start(8);
  for (const int ranks : {2, 4, 8}) {
    for (const Where where : {kOnHost, kOnDevice}) {
      Slice slice(*this, rank_of(ranks - 2, ranks), where);
      const std::uint64_t whole_join = Worker(*this, model_to_split(9)).sync();
      EXPECT_LT(slice.subscriber.sync()->info().bytes, 1.2 * whole_join / ranks);
      const Model before = trainer;
      const Report report = train_and_publish(1, 0.05);
      const std::shared_ptr<Update> update = slice.subscriber.sync();
      EXPECT_LT(update->info().bytes, 1.25 * report.bytes / ranks);
      EXPECT_EQ(update->info().warning, "");
      EXPECT_TRUE(slice.holds(trainer));
      EXPECT_EQ(slice.subscriber.sync(), nullptr);
      update->undo();
      EXPECT_TRUE(slice.holds(before));
    }
  }
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(SplitStream, ARanksRunsInABucketTakeOneRequest) {
  for (int i = 0; i < 20; ++i)
    trainer.add(fmt::format("w{:02}", i), DType::kBF16, {256, 512}, random);
  start(8);
  Slice slice(
      *this,
      [](Model& model) {
        std::vector<Shard> shards = slice_of(model, 7, 8, 0);
        shards[0] = slice_of(model, 7, 8, 1)[0];
        return shards;
      },
      kOnHost, {}, trainer);
  slice.subscriber.sync();
  train_and_publish(1, 0.02);
  ASSERT_EQ(objects("000001-v").size(), 3);
  int requests = 0;
  slice.link->before = [&](const Call& call) { requests += call.is("get", "-0.0") ? 1 : 0; };
  slice.subscriber.sync();
  EXPECT_TRUE(slice.holds(trainer));
  EXPECT_EQ(requests, 3);  // The directory, the uncut tensors and its own runs.
}

TEST_F(SplitStream, ASliceCatchesUpGoesBackAndRepairsOneTensorByItself) {
  start(4);
  Slice slice(*this, rank_of(1, 4));
  const std::uint64_t first_load = slice.subscriber.sync()->info().bytes;
  train_and_publish(3);
  EXPECT_LT(slice.subscriber.sync()->info().bytes, first_load / 5);
  EXPECT_TRUE(slice.holds(trainer));

  slice.model["up_proj.weight"].bytes[512 * 512 * 2 + 5] ^= 1;
  const std::shared_ptr<Update> repair = slice.subscriber.sync();
  EXPECT_THAT(repair->info().changed_tensors, ::testing::ElementsAre("up_proj.weight"));
  EXPECT_LT(repair->info().bytes, 0.7 * first_load);
  EXPECT_TRUE(slice.holds(trainer));

  slice.subscriber.sync({1});
  EXPECT_TRUE(slice.holds(versions.at(1)));
}

TEST_F(SplitStream, ASliceFindsWhichVersionItHoldsWithoutAnAnchor) {
  trainer.save(folder / "base.safetensors");
  publisher =
      make_publisher({.base = folder / "base.safetensors", .upload_base = false, .split = 4});
  Slice slice(*this, rank_of(3, 4), kOnHost, {}, trainer);
  train_and_publish(2);
  const std::shared_ptr<Update> update = slice.subscriber.prepare();
  EXPECT_EQ(slice.subscriber.version(), 0);
  update->commit();
  EXPECT_TRUE(slice.holds(trainer));
}

TEST_F(SplitStream, ARankThatDoesNotFitCopiesOnlyTheBlocksThatItSharesAndSaysSoOnce) {
  start(8);
  for (const Where where : {kOnHost, kOnDevice}) {
    const Share thirds = [](Model& model) {
      std::vector<Shard> shards = engine_share(model, 0, 8);
      shards.back() = slice_of(model, 0, 5, 0).back();
      shards.back().view.shape[0] = 410;
      return shards;
    };
    Slice slice(*this, thirds, where);
    const std::string warning = slice.subscriber.sync()->info().warning;
    EXPECT_THAT(warning, ::testing::HasSubstr("a private copy of 524288 bytes"));
    EXPECT_THAT(warning, ::testing::HasSubstr("split=40 "));
    const Report report = train_and_publish(1, 0.05);
    const std::shared_ptr<Update> update = slice.subscriber.sync();
    EXPECT_EQ(update->info().warning, "");
    EXPECT_LT(update->info().bytes, report.bytes / 4);
    EXPECT_TRUE(slice.holds(trainer));
  }
}

TEST_F(SplitStream, ASliceGetsPastVersionsThatWereCutOtherwiseOrNotAtAll) {
  start(4);
  Slice slice(*this, rank_of(1, 4));
  slice.subscriber.sync();
  for (const Split& other : {Split(), Split(3)}) {
    start(other);
    train_and_publish();
    start(8);
    train_and_publish();
    slice.subscriber.sync();
    EXPECT_TRUE(slice.holds(trainer));
  }
  start({});
  EXPECT_FAILS(MismatchError, "published with split", slice.subscriber.sync());
}

TEST_F(SplitStream, ASliceMustHoldSomeOfEveryTensor) {
  start(4);
  Slice slice(*this, [](Model& model) { return slice_of(model, 0, 4, 0); });
  EXPECT_FAILS(MismatchError, "Only in the stream: 'norm.weight'", slice.subscriber.sync());
}

TEST_F(SplitStream, DamageInARanksOwnRunsOrInTheCutsIsNeverTaken) {
  start(2);
  Slice slice(*this, rank_of(1, 2));
  slice.subscriber.sync();
  train_and_publish(1, 0.05);
  damage(objects("000001-v")[0].key);
  EXPECT_FAILS(CorruptError, "damaged", slice.subscriber.sync());
  EXPECT_TRUE(slice.holds(versions.at(0)));
  publish({.full = true});
  slice.subscriber.sync();
  EXPECT_TRUE(slice.holds(trainer));

  train_and_publish();
  damage(cuts_key(3));
  EXPECT_FAILS(CorruptError, "checksum", slice.subscriber.sync());
  EXPECT_THAT(audit().problems, ::testing::Contains(::testing::HasSubstr(cuts_key(3))));
  expect_joiner_reaches(3, {}, model_to_split(9));
  train_and_publish();
  slice.subscriber.sync();
  EXPECT_TRUE(slice.holds(trainer));
}

TEST_F(SplitStream, AnAnchorThatIsAddedLaterIsCutTooAndRetentionRemovesTheCuts) {
  start(8);
  train_and_publish(3);
  const std::uint64_t whole = anchor(3);
  gc(1);
  EXPECT_EQ(objects("4294967295").size(), 1);
  Slice slice(*this, rank_of(5, 8));
  EXPECT_LT(slice.subscriber.sync()->info().bytes, whole / 7);
  EXPECT_TRUE(slice.holds(trainer));
}

TEST_F(SplitStream, AGroupOfWorkersNeedsNoMirrorWhateverTheTrainersSharding) {
  Ranks trainers(3);
  std::vector<std::unique_ptr<Publisher>> publishers(3);
  trainers.run([&](int rank) {
    publishers[rank] = make_publisher({.group = trainers.group(rank), .split = 4});
  });
  Model held = model_to_split(9);
  Ranks workers(4);
  std::vector<std::unique_ptr<Subscriber>> subscribers;
  std::vector<Model> norms(4, held);
  for (int rank = 0; rank < 4; ++rank) {
    std::vector<Shard> shards = engine_share(held, rank, 4);
    shards[1] = (rank == 0 ? held : norms[rank]).shards()[1];
    subscribers.push_back(std::make_unique<Subscriber>(
        store, open_arrays(shards), SubscriberOptions{.group = workers.group(rank)}));
  }
  for (const std::size_t axis : {0, 0, 1, 1}) {
    trainer.train(random, 0.05);
    std::atomic<std::uint64_t> sent = 0;
    trainers.run([&](int rank) {
      sent = publishers[rank]->publish(*open_arrays(slice_of(trainer, rank, 3, axis))).bytes;
    });
    workers.run([&](int rank) { EXPECT_LT(subscribers[rank]->sync()->info().bytes, sent / 2); });
    EXPECT_EQ(held, trainer);
  }
}

TEST_F(SplitStream, EveryWayOfPublishingWritesTheSameBytes) {
  std::vector<std::vector<Buffer>> streams;
  for (const Where where : {kOnHost, kOnDevice}) {
    for (const bool tracks : {false, true}) {
      PlacedTrainer one(trainer, where,
                        {.tracker = tracks ? std::make_shared<Tracker>() : nullptr, .split = 8});
      for (int step = 0; step < 3; ++step) {
        one.step();
        one.publish();
      }
      EXPECT_TRUE(!tracks || one.tracker->missed().empty());
      streams.push_back(data_in(*one.store));
      EXPECT_TRUE(streams.back() == streams.front());
    }
  }
}

TEST_F(SplitStream, ATrackedCastIsNotedInTheCutChunks) {
  const auto tracker = std::make_shared<Tracker>();
  publisher = make_publisher({.tracker = tracker, .split = 8});
  publish();
  Model master = trainer;
  master.train(random);
  tracker->cast(*master.open(), *trainer.open());
  EXPECT_LT(publish().changed, 40'000);
  EXPECT_TRUE(tracker->missed().empty());
  expect_joiner_reaches(1, {}, model_to_split(9));
}

TEST_F(SplitStream, TiedTensorsThatAreCutDifferentlyEachGetTheirOwnRuns) {
  const auto tied = [](Model& model) {
    std::vector<Shard> shards = model.shards();
    shards.emplace_back(shards.back()).name = "wo.weight";
    return open_arrays(shards);
  };
  publisher = make_publisher({.split = 4});
  publisher->publish(*tied(trainer));
  const Share columns = [](Model& model) {
    Shard shard = slice_of(model, 2, 4, 1).back();
    shard.name = "wo.weight";
    return std::vector{shard};
  };
  Slice slice(*this, columns, kOnHost, {.only = {{"wo.weight"}}});
  slice.subscriber.sync();
  trainer.train(random);
  publisher->publish(*tied(trainer));
  EXPECT_TRUE(slice.subscriber.sync()->info().undoable);
  EXPECT_TRUE(slice.holds(trainer));
}

std::vector<Shape> edges_for(const std::string& name, const Shape& shape, const Split& split) {
  const auto cuts = choose_cuts(split, Schema({{name, DType::kBF16, shape}}));
  return cuts->grid(0) != nullptr ? cuts->grid(0)->edges() : std::vector<Shape>();
}

TEST(Cuts, FollowTheWayThatEnginesSplitEachTensor) {
  using Edges = std::vector<Shape>;
  EXPECT_EQ(edges_for("a.q_proj.weight", {8, 6}, 4), (Edges{{0, 2, 4, 6, 8}, {0, 6}}));
  EXPECT_EQ(edges_for("a.q_proj.bias", {8}, 2), (Edges{{0, 4, 8}}));
  EXPECT_EQ(edges_for("a.o_proj.weight", {8, 6}, 2), (Edges{{0, 8}, {0, 3, 6}}));
  EXPECT_EQ(edges_for("a.o_proj.bias", {8}, 2), Edges());
  EXPECT_EQ(edges_for("a.norm.weight", {8}, 2), Edges());
  EXPECT_EQ(edges_for("a.gate_up_proj.weight", {8, 6}, 2), (Edges{{0, 2, 4, 6, 8}, {0, 6}}));
  EXPECT_EQ(edges_for("experts.down_proj", {4, 8, 6}, 2), (Edges{{0, 2, 4}, {0, 8}, {0, 6}}));
  EXPECT_EQ(edges_for("lm_head.weight", {250, 6}, 2), (Edges{{0, 125, 128, 250}, {0, 6}}));
  EXPECT_EQ(edges_for("w", {10, 6}, 4), (Edges{{0, 3, 5, 6, 9, 10}, {0, 6}}));
  EXPECT_EQ(edges_for("w", {0, 6}, 4), Edges());
  EXPECT_EQ(edges_for("w", {}, 4), Edges());
  EXPECT_EQ(edges_for("w", {8, 6}, Split({{"*", 4}, {"w", std::vector{1, 3}}})),
            (Edges{{0, 8}, {0, 2, 4, 6}}));
}

TEST(Cuts, ASuggestionHasOneRuleForTensorsThatAreSplitAlike) {
  Random random(1);
  Model model;
  for (const char* name : {"h.0.fc1", "h.0.fc2", "h.1.fc1", "h.1.fc2", "w0", "w1"})
    model.add(name, DType::kBF16, {8, 8}, random);
  std::vector<Shard> shards = slice_of(model, 1, 4, 1);
  for (const std::size_t by_rows : {0, 2}) shards[by_rows] = slice_of(model, 1, 4, 0)[by_rows];
  const std::shared_ptr<Target> share = open_arrays(shards);
  const Schema schema = Schema::of(share->shards());
  EXPECT_EQ(describe(suggest_split({*share, schema, Coverage::kPart})),
            "{'h*.fc2': [1, 4], 'w*': [1, 4], '*': 4}");
}

TEST_F(SplitStream, ASplitThatCannotBeMeantIsRefusedBeforeAnythingIsStored) {
  EXPECT_FAILS(std::invalid_argument, "from 1 to 1024", make_publisher({.split = 0}));
  EXPECT_FAILS(MismatchError, "'up_proj' in split applies to no tensor",
               start(Split({{"up_proj", 2}})));
  EXPECT_FAILS(UnsupportedError, "more than 65536 blocks",
               start(Split({{"*", std::vector{512, 512}}})));
  EXPECT_TRUE(objects().empty());
}

}  // namespace
}  // namespace sparsesync::test
