#include "support/placed_stream.h"
#include "support/thread_group.h"

// What every back end must do. Each result is checked against plain bytes, or against the host's.
namespace sparsesync::test {
namespace {

class Conformance : public ::testing::TestWithParam<Where> {
 protected:
  // Every kind of cell, and a tensor of two tiles that do not end with a whole sheet.
  static Model mixed(std::uint64_t seed = 0) {
    Random random(seed);
    Model model;
    model.add("bf16", DType::kBF16, {270, 500}, random)
        .add("empty", DType::kBF16, {0, 4}, random)
        .add("f16", DType::kF16, {30, 100}, random)
        .add("f32", DType::kF32, {40, 64}, random)
        .add("fp4", DType::kF4, {6, 40}, random)
        .add("fp8", DType::kF8E4M3, {50, 70}, random)
        .add("i64", DType::kI64, {300}, random)
        .add("scalar", DType::kF32, {}, random);
    return model;
  }

  static std::string backend_name() { return GetParam() ? "cuda" : "host"; }

  // From none to all, and back to few.
  static void expect_the_hosts_stream(const PublisherOptions& options) {
    PlacedTrainer reference(mixed(), kOnHost, {.profile = options.profile});
    PlacedTrainer trainer(mixed(), GetParam(), options);
    PlacedWorker worker(trainer.store, mixed(1), GetParam(), {.threads = options.threads});
    for (const double share : {0.0, 0.0, 0.0001, 0.01, 0.2, 0.6, 1.0, 0.01}) {
      SCOPED_TRACE(share);
      reference.step(share);
      trainer.step(share);
      const Report expected = reference.publish();
      const Report report = trainer.publish();
      EXPECT_EQ(std::tie(report.digest, report.changed),
                std::tie(expected.digest, expected.changed));
      const Model before = worker.holds();
      const std::shared_ptr<Update> update = worker.subscriber.prepare();
      EXPECT_EQ(worker.holds(), before);
      update->commit();
      EXPECT_EQ(worker.holds(), trainer.model);
      update->undo();
      EXPECT_EQ(worker.holds(), before);
      update->commit();
      EXPECT_EQ(report.backend, backend_name());
      EXPECT_EQ(update->info().backend, backend_name());
    }
    EXPECT_TRUE(data_in(*trainer.store) == data_in(*reference.store));
  }

  struct RankWeights {
    RankWeights(Model start, int rank, int ranks, std::size_t axis)
        : model(std::move(start)), placed(slice_of(model, rank, ranks, axis), GetParam()) {}

    Model model;
    Placed placed;
  };

  // Three ranks publish these versions, each from its columns.
  static std::shared_ptr<Store> publish_by_columns(const std::vector<Model>& versions,
                                                   Profile profile) {
    std::shared_ptr<Store> store = make_memory_store("the store");
    use_emulator();
    run_ranks(3, [&](const std::shared_ptr<Group>& group) {
      RankWeights mine(versions[0], group->rank(), group->size(), 1);
      Publisher publisher(store,
                          {.profile = profile, .group = group, .snapshot = SnapshotPlace::kDevice});
      for (const Model& version : versions) {
        mine.model.copy_from(version);
        publisher.publish(mine.placed.push());
      }
    });
    return store;
  }

  static std::vector<Model> some_versions(std::size_t count) {
    Random random(2);
    std::vector<Model> versions = {mixed()};
    while (versions.size() < count)
      nudge(versions.emplace_back(Model(versions.back())), random, 0.01);
    return versions;
  }
};

INSTANTIATE_TEST_SUITE_P(Backends, Conformance, ::testing::Values(kOnHost, kOnDevice),
                         [](const auto& test) { return test.param ? "Cuda" : "Host"; });

TEST_P(Conformance, WritesTheSameStreamWithASnapshotOnTheHost) {
  expect_the_hosts_stream({.threads = 2});
}

TEST_P(Conformance, WritesTheSameStreamWithASnapshotOnTheDevice) {
  expect_the_hosts_stream({.profile = Profile::kSliceable, .snapshot = SnapshotPlace::kDevice});
}

TEST_P(Conformance, WritesTheSameStreamWithATracker) {
  expect_the_hosts_stream({.tracker = std::make_shared<Tracker>()});
}

TEST_P(Conformance, StartsFromABaseAndKeepsASnapshotInAFile) {
  const TemporaryFolder folder;
  mixed().save(folder / "base.safetensors");
  PlacedTrainer reference(mixed(), kOnHost, {.base = folder / "base.safetensors"});
  reference.step();
  const Report expected = reference.publish();
  for (const SnapshotPlace place : {SnapshotPlace::kHost, SnapshotPlace::kDevice}) {
    PlacedTrainer trainer(mixed(), GetParam(),
                          {.base = folder / "base.safetensors",
                           .snapshot_dir = folder / "snapshot",
                           .snapshot = place});
    trainer.step();
    EXPECT_EQ(trainer.publish().digest, expected.digest);
    EXPECT_TRUE(data_in(*trainer.store) == data_in(*reference.store));
    EXPECT_EQ(trainer.publish().changed, 0);
  }
}

TEST_P(Conformance, CarriesAChangeOverAPublishThatFailed) {
  for (const PublisherOptions& options : {PublisherOptions{},
                                          {.snapshot = SnapshotPlace::kDevice},
                                          {.tracker = std::make_shared<Tracker>()}}) {
    PlacedTrainer reference(mixed(), kOnHost);
    PlacedTrainer trainer(mixed(), GetParam(), options);
    for (PlacedTrainer* one : {&reference, &trainer}) {
      one->publish();
      one->step();
    }
    trainer.link->before = [](const Call& call) {
      if (call.key.starts_with("data/")) throw UnsupportedError("the store is read-only");
    };
    EXPECT_FAILS(UnsupportedError, "read-only", trainer.publish());
    trainer.link->before = nullptr;
    for (PlacedTrainer* one : {&reference, &trainer}) {
      one->step();
      one->publish();
    }
    EXPECT_TRUE(data_in(*trainer.store) == data_in(*reference.store));
  }
}

TEST_P(Conformance, SendsWholeWhatATrackerMissed) {
  PlacedTrainer trainer(mixed(), GetParam(), {.tracker = std::make_shared<Tracker>()});
  trainer.publish();
  PlacedWorker worker(trainer.store, mixed(), GetParam());
  for (int round = 0; round < 2; ++round) {
    trainer.step();
    trainer.model["f16"].bytes[9] ^= 4;
    trainer.placed.push();
    trainer.publish();
    EXPECT_EQ(trainer.tracker->missed(), std::vector<std::string>{"f16"});
    worker.subscriber.sync();
    EXPECT_EQ(worker.holds(), trainer.model);
  }
}

TEST_P(Conformance, CastsMastersWhereverTheyAreAndNotesTheChanges) {
  for (const Where masters_at : {kOnHost, GetParam()}) {
    Random random(3);
    Model master;
    master.add("w", DType::kF32, {90, 70}, random);
    Model working;
    working.add("w", DType::kBF16, {90, 70}, random);
    Placed masters(master, masters_at);
    PlacedTrainer trainer(working, GetParam(), {.tracker = std::make_shared<Tracker>()});
    trainer.publish();
    PlacedWorker worker(trainer.store, working, kOnHost);
    for (int step = 0; step < 4; ++step) {
      for (int cell = 0; cell < 60; ++cell) ++master["w"].bytes[4 * (random() % 6300) + 2];
      trainer.tracker->cast(masters.push(), *trainer.placed.target());
      if (step == 2) continue;
      const Report report = trainer.publish();
      EXPECT_EQ(report.digest, digest(*master.open(), {.dtype = DType::kBF16}));
      EXPECT_TRUE(step == 0 || report.changed <= 120);
      EXPECT_TRUE(trainer.tracker->missed().empty());
      worker.subscriber.sync();
      trainer.placed.pull();
      EXPECT_EQ(worker.holds(), trainer.model);
    }
  }
}

TEST_P(Conformance, ReplaysChainsOfDeltasThatRanksCutInAnyWay) {
  const std::vector<Model> versions = some_versions(4);
  const std::shared_ptr<Store> store = publish_by_columns(versions, Profile::kSmallest);
  for (const std::uint64_t patch_bytes : {std::uint64_t{1}, UINT64_MAX}) {
    for (const Model& start : {versions[2], versions[0], mixed(1)}) {
      PlacedWorker worker(store, start, GetParam(), {.patch_bytes = patch_bytes});
      EXPECT_EQ(worker.subscriber.sync()->info().undoable, patch_bytes != 1);
      EXPECT_EQ(worker.holds(), versions[3]);
    }
  }
}

TEST_P(Conformance, GivesRanksTheirRowsOfChunksThatWereCutByColumns) {
  const std::vector<Model> versions = some_versions(4);
  const TemporaryFolder folder;
  for (const Profile profile : {Profile::kSliceable, Profile::kSmallest}) {
    const std::shared_ptr<Store> store = publish_by_columns(versions, profile);
    run_ranks(3, [&](const std::shared_ptr<Group>& group) {
      RankWeights mine(versions[0], group->rank(), group->size(), 0);
      SubscriberOptions options{.group = group};
      if (profile == Profile::kSmallest) options.cache_dir = folder.path();
      Subscriber subscriber(store, mine.placed.target(), options);
      for (const std::uint64_t version : {1, 3}) {
        subscriber.sync({version});
        EXPECT_EQ(digest(*mine.placed.target(), {.group = group}),
                  digest(*Model(versions[version]).open()));
      }
    });
  }
}

TEST_P(Conformance, PatchesTiesReplicasAndOverlaps) {
  Random random(4);
  const auto views_of = [](Model& model) {
    const Shard whole = model.shards()[0];
    const auto named = [&](const char* name) { return Shard{name, whole.view}; };
    Shard top = named("top");
    top.view.shape[0] = 10;
    Shard replica = model.shards()[2];
    replica.name = "b";
    return std::vector<Shard>{named("a"), named("tied"), top, model.shards()[1], replica};
  };
  Model model;
  for (const char* name : {"a", "b", "c"}) model.add(name, DType::kBF16, {40, 50}, random);
  Model follower = model;
  model["c"] = model["b"];
  Placed trainer(views_of(model), GetParam());
  Placed worker(views_of(follower), GetParam());
  const std::shared_ptr<Store> store = make_memory_store("the store");
  Publisher publisher(store, {.snapshot = SnapshotPlace::kDevice});
  Subscriber subscriber(store, worker.target());
  for (int step = 0; step < 3; ++step) {
    publisher.publish(trainer.push());
    subscriber.sync();
    worker.pull();
    EXPECT_EQ(follower, model);
    nudge(model, random, 0.02);
    std::ranges::copy(model["b"].bytes, model["c"].bytes.begin());
  }
}

TEST_P(Conformance, TakesBackACommitThatFindsAForeignCell) {
  PlacedTrainer trainer(mixed(), kOnHost);
  trainer.publish();
  PlacedWorker worker(trainer.store, mixed(), GetParam());
  trainer.step();
  trainer.model["f32"].bytes[2] = mixed()["f32"].bytes[2] + 1;
  trainer.publish();
  const std::shared_ptr<Update> update = worker.subscriber.prepare();
  worker.model["f32"].bytes[2] += 2;
  worker.placed.push();
  const Model before = worker.model;
  EXPECT_FAILS(MismatchError, "something else wrote to the weights", update->commit());
  EXPECT_EQ(worker.holds(), before);
  worker.subscriber.sync();
  EXPECT_EQ(worker.holds(), trainer.model);
}

TEST_P(Conformance, RefusesOtherWeightsInTheSameWordsAndLeavesThemAlone) {
  std::vector<Model> versions = some_versions(2);
  const Buffer delta = diff(*versions[0].open(), *versions[1].open());
  Model stranger = mixed(1);
  std::string words;
  try {
    sparsesync::apply(*stranger.open(), delta);
  } catch (const MismatchError& error) {
    words = error.what();
  }
  ASSERT_FALSE(words.empty());
  Placed placed(stranger, GetParam());
  EXPECT_FAILS(MismatchError, words, sparsesync::apply(*placed.target(), delta));
  placed.pull();
  EXPECT_EQ(stranger, mixed(1));
}

}  // namespace
}  // namespace sparsesync::test
