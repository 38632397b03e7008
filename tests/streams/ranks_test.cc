#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

constexpr std::size_t kRows = 0;
constexpr std::size_t kColumns = 1;

template <typename Kind>
void expect_all_fail(std::string_view words, const std::vector<std::exception_ptr>& failures) {
  for (const std::exception_ptr& failure : failures) {
    EXPECT_FAILS(Kind, words, if (failure) std::rethrow_exception(failure));
  }
}

class Sharded : public StreamFixture {
 protected:
  struct Trainers {
    Trainers(Sharded& owner, int size, std::size_t split_axis, PublisherOptions options = {})
        : test(owner), ranks(size), axis(split_axis), publishers(size) {
      options.runtime = test.runtime;
      for (int rank = 0; rank < size; ++rank)
        links.push_back(std::make_shared<HookedStore>(test.store));
      ranks.run([&](int rank) {
        PublisherOptions mine = options;
        mine.group = ranks.group(rank);
        publishers[rank] = std::make_unique<Publisher>(links[rank], mine);
      });
    }

    std::vector<Shard> shards(int rank) { return slice_of(test.trainer, rank, ranks.size(), axis); }
    std::vector<std::exception_ptr> attempt() {
      return ranks.attempt(
          [&](int rank) { publishers[rank]->publish(*open_arrays(shards(rank))); });
    }
    Report publish(bool is_async = false) {
      std::vector<Report> reports(publishers.size());
      ranks.run([&](int rank) {
        const std::shared_ptr<Target> mine = open_arrays(shards(rank));
        Publisher& publisher = *publishers[rank];
        reports[rank] =
            is_async ? publisher.publish_async(*mine)->result() : publisher.publish(*mine);
      });
      for (const Report& report : reports) {
        EXPECT_EQ(report.digest, digest(*test.trainer.open()));
        EXPECT_EQ(std::tie(report.version, report.bytes, report.anchor_bytes),
                  std::tie(reports[0].version, reports[0].bytes, reports[0].anchor_bytes));
      }
      test.versions[reports[0].version] = test.trainer;
      return reports[0];
    }
    Report step(double share = 0.01, bool is_async = false) {
      test.trainer.train(test.random, share);
      return publish(is_async);
    }

    Sharded& test;
    Ranks ranks;
    std::size_t axis;
    std::vector<std::shared_ptr<HookedStore>> links;
    std::vector<std::unique_ptr<Publisher>> publishers;
  };

  // A rank's model is whole, but all that is not its slice keeps a stranger's values.
  struct Workers {
    Workers(Sharded& owner, int size, std::size_t split_axis, SubscriberOptions options = {})
        : test(owner),
          ranks(size),
          axis(split_axis),
          models(size, Model::typical(999, test.trainer["a"].shape[0])) {
      // A virtual clock would run out while another rank holds the mirror.
      if (!options.cache_dir) options.runtime = test.runtime;
      for (int rank = 0; rank < size; ++rank) {
        options.group = ranks.group(rank);
        links.push_back(std::make_shared<HookedStore>(test.store));
        subscribers.emplace_back(links[rank], open_arrays(slice_of(models[rank], rank, size, axis)),
                                 options);
      }
    }

    std::vector<std::exception_ptr> attempt() {
      return ranks.attempt([&](int rank) { subscribers[rank].sync(); });
    }
    std::uint64_t sync(std::optional<std::uint64_t> version = std::nullopt) {
      const std::uint64_t before = bytes_read();
      ranks.run([&](int rank) { subscribers[rank].sync({version}); });
      expect_at(version.value_or(test.versions.rbegin()->first));
      return bytes_read() - before;
    }
    [[nodiscard]] std::uint64_t bytes_read() const {
      std::uint64_t bytes = 0;
      for (const auto& link : links) bytes += link->bytes_read;
      return bytes;
    }
    [[nodiscard]] bool holds(int rank, std::uint64_t version) {
      const auto mine = open_arrays(slice_of(models[rank], rank, ranks.size(), axis));
      const auto wanted =
          open_arrays(slice_of(test.versions.at(version), rank, ranks.size(), axis));
      for (std::size_t shard = 0; shard < mine->shards().size(); ++shard) {
        std::array<Buffer, 2> scratch;
        const Box& box = mine->shards()[shard].box;
        if (!std::ranges::equal(mine->read(shard, box, scratch[0]),
                                wanted->read(shard, box, scratch[1])))
          return false;
      }
      return true;
    }
    void expect_at(std::uint64_t version) {
      for (int rank = 0; rank < ranks.size(); ++rank) {
        EXPECT_EQ(subscribers[rank].version(), version);
        EXPECT_TRUE(holds(rank, version)) << "rank " << rank;
      }
    }

    Sharded& test;
    Ranks ranks;
    std::size_t axis;
    std::vector<Model> models;
    std::vector<std::shared_ptr<HookedStore>> links;
    std::deque<Subscriber> subscribers;
  };

  static void time_out_once(Ranks& ranks, int victim, int exchange, bool& has_fired) {
    ranks.on_sent = [victim, exchange, &has_fired](int rank, const Buffer&) mutable {
      if (rank != victim || exchange-- != 0) return;
      has_fired = true;
      throw TimeoutError("injected timeout");
    };
  }
  [[nodiscard]] std::uint64_t versions_stored() {
    return store->list("manifests", Deadline()).size();
  }
};

TEST_F(Sharded, AnySplitFeedsAnyOtherInEitherProfile) {
  trainer = Model::typical(0, 600);
  for (const Profile profile : {Profile::kSliceable, Profile::kSmallest}) {
    for (const std::size_t axis : {kRows, kColumns}) {
      Trainers trainers(*this, 3, axis, {.resume = true, .profile = profile});
      const bool has_mirror = profile == Profile::kSmallest;
      const auto cache = has_mirror ? std::optional(folder.path()) : std::nullopt;
      Worker whole(*this, Model::typical(999, 600));
      Workers split(*this, 2, 1 - axis, {.cache_dir = cache});
      for (int step = 0; step < 3; ++step) {
        const Report report = trainers.step(0.01, step == 2);
        whole.sync();
        EXPECT_EQ(whole.model, trainer);
        const std::uint64_t bytes = split.sync();
        // Each rank reads a few records, and with a mirror only one reads the delta.
        if (step > 0) {
          EXPECT_LT(bytes, report.bytes * (has_mirror ? 1 : 2) + 6000);
        }
      }
    }
  }
}

TEST_F(Sharded, TheSmallestProfileAsksForAMirrorOnlyIfTensorsAreSplit) {
  train_and_publish(1);
  expect_all_fail<UnsupportedError>("cache_dir", Workers(*this, 2, kRows).attempt());

  Ranks stages(2);
  Model model = stranger();
  stages.run([&](int rank) {
    std::vector<Shard> shards = model.shards();
    std::erase_if(shards, [&](const Shard& shard) { return (shard.name < "c") == (rank == 0); });
    Subscriber subscriber(store, open_arrays(shards),
                          {.runtime = runtime, .group = stages.group(rank)});
    EXPECT_EQ(subscriber.sync()->info().changed_tensors.size(), shards.size());
  });
  EXPECT_EQ(model, trainer);
}

TEST_F(Sharded, ReplicasAreSentOnceSharedOutAndCompared) {
  Trainers trainers(*this, 2, kRows);
  Model replica = trainer;
  const auto publish_replicas = [&] {
    return trainers.ranks.attempt([&](int rank) {
      trainers.publishers[rank]->publish(*(rank == 0 ? trainer : replica).open());
    });
  };
  publish_replicas();
  versions[0] = trainer;
  expect_joiner_reaches(0);
  for (const auto& link : trainers.links)
    EXPECT_NEAR(link->bytes_written, kAnchorBytes / 2.0, 10'000);
  replica["b"].bytes[5] ^= 1;
  expect_all_fail<MismatchError>("of tensor 'b' differ", publish_replicas());
  EXPECT_EQ(versions_stored(), 1);
}

TEST_F(Sharded, GapsOverlapsAndMissingTensorsAreNamedOnEveryRank) {
  Trainers trainers(*this, 2, kRows);
  trainers.publish();
  const auto with = [&](const std::function<void(int, std::vector<Shard>&)>& spoil) {
    return trainers.ranks.attempt([&](int rank) {
      std::vector<Shard> shards = trainers.shards(rank);
      spoil(rank, shards);
      trainers.publishers[rank]->publish(*open_arrays(shards));
    });
  };
  expect_all_fail<MismatchError>(
      "tensor 'b' cover", with([](int rank, auto& shards) { shards[1].view.shape[0] -= rank; }));
  expect_all_fail<MismatchError>("tensor 'c' overlap",
                                 with([](int rank, auto& shards) { shards[2].offset[0] -= rank; }));
  expect_all_fail<MismatchError>("Only in the stream: 'a'",
                                 with([](int, auto& shards) { shards.erase(shards.begin()); }));
  expect_all_fail<MismatchError>(
      "'a' is given as both", with([](int rank, auto& shards) { (*shards[0].shape)[0] += rank; }));
  EXPECT_EQ(versions_stored(), 1);
  EXPECT_FALSE(trainers.step().full);
}

TEST_F(Sharded, RanksMustShareAStoreAndMakeTheSameCalls) {
  Ranks ranks(2);
  expect_all_fail<StoreError>("that all ranks share", ranks.attempt([&](int rank) {
    Publisher(make_memory_store("its own"), {.runtime = runtime, .group = ranks.group(rank)});
  }));
  Trainers trainers(*this, 2, kRows);
  expect_all_fail<std::invalid_argument>(
      "rank 1 to publish a full version", trainers.ranks.attempt([&](int rank) {
        trainers.publishers[rank]->publish(*open_arrays(trainers.shards(rank)),
                                           {.full = rank == 1});
      }));
  EXPECT_EQ(trainers.publish().version, 0);
}

TEST_F(Sharded, AFailedUploadOnOneRankLeavesNothingAndLosesNothing) {
  Trainers trainers(*this, 3, kColumns);
  trainers.publish();
  const std::size_t objects_before = objects().size();
  trainer.train(random);
  trainers.links[2]->before = HookedStore::fail_once("put", "data/");
  expect_all_fail<StoreError>("injected failure", trainers.attempt());
  EXPECT_EQ(versions_stored(), 1);
  EXPECT_EQ(objects().size(), objects_before);
  EXPECT_FALSE(trainers.step().full);
  expect_joiner_reaches(1);
}

TEST_F(Sharded, APublishSurvivesATimeoutInAnyExchange) {
  Trainers trainers(*this, 3, kRows);
  trainers.publish();
  Worker worker(*this, trainer);
  for (const int victim : {0, 2}) {
    bool has_fired = true;
    for (int exchange = 0; std::exchange(has_fired, false); ++exchange) {
      SCOPED_TRACE(exchange);
      trainer.train(random, 0.001);
      time_out_once(trainers.ranks, victim, exchange, has_fired);
      const std::uint64_t before = versions_stored();
      const std::exception_ptr failure = trainers.attempt()[victim];
      EXPECT_EQ(failure != nullptr, has_fired);
      trainers.ranks.on_sent = nullptr;
      worker.sync();
      EXPECT_EQ(worker.model == trainer, versions_stored() > before);
      EXPECT_FALSE(trainers.step(0.001).full);
      worker.sync();
      EXPECT_EQ(worker.model, trainer);
    }
  }
}

TEST_F(Sharded, ALateRanksWeightsNeverJoinTheOthersNextStep) {
  Trainers trainers(*this, 2, kRows);
  trainers.publish();
  Model late = trainer;
  late.train(random);
  trainer.train(random);
  const auto publish = [&](int rank, Model& model) {
    trainers.publishers[rank]->publish(*open_arrays(slice_of(model, rank, 2, kRows)));
  };
  trainers.ranks.run([&](int rank) {
    if (rank == 0) {
      EXPECT_FAILS(TimeoutError, "the other ranks", publish(0, late));
    }
  });
  trainers.ranks.run([&](int rank) {
    if (rank == 1) {
      EXPECT_FAILS(TimeoutError, "gave up on call 2", publish(1, late));
    }
    publish(rank, trainer);
  });
  versions[1] = trainer;
  expect_joiner_reaches(1);
}

TEST_F(Sharded, ARestartOnOtherRanksSendsADeltaFromAnyCheckpoint) {
  {
    Trainers first(*this, 4, kColumns);
    for (int step = 0; step < 4; ++step) first.step();
  }
  int ranks = 1;
  for (const int checkpoint : {3, 1, -1}) {
    if (checkpoint < 0) trainer.train(random);
    if (checkpoint >= 0) trainer = versions.at(checkpoint);
    Trainers resumed(*this, ++ranks, kRows, {.resume = true});
    const Report report = resumed.publish();
    EXPECT_FALSE(report.full);
    EXPECT_LT(report.bytes, kAnchorBytes / 10);
    expect_joiner_reaches(report.version);
  }
}

TEST_F(Sharded, RanksShareTheBaseTheAnchorsAndRetention) {
  trainer.save(folder / "base.safetensors");
  Trainers trainers(*this, 2, kColumns, {.base = folder / "base.safetensors", .keep = 2});
  EXPECT_GT(trainers.links[1]->bytes_written, kAnchorBytes / 3);
  EXPECT_LT(trainers.step().bytes, kAnchorBytes / 10);
  std::uint64_t anchor_bytes = 0;
  for (int step = 0; step < 12; ++step)
    anchor_bytes += trainers.step(0.5, step % 2 == 0).anchor_bytes;
  EXPECT_GT(anchor_bytes, kAnchorBytes);
  EXPECT_TRUE(objects("data/000000000000").empty());
  EXPECT_TRUE(audit().problems.empty());
  expect_joiner_reaches(13);
}

TEST_F(Sharded, WorkersRepairOneRanksDamageUndoAndGoBack) {
  for (const Profile profile : {Profile::kSliceable, Profile::kSmallest}) {
    publisher = make_publisher({.resume = true, .profile = profile});
    const std::uint64_t first = train_and_publish().version;
    // The budget holds a patch, and not a shard.
    Workers workers(*this, 3, kColumns, {.cache_dir = folder.path(), .patch_bytes = 20'000});
    workers.sync();
    workers.models[0]["d"].bytes[0] ^= 1;
    workers.sync();
    train_and_publish(2);
    workers.ranks.run([&](int rank) { workers.subscribers[rank].sync()->undo(); });
    workers.expect_at(first);
    workers.sync();
    workers.sync(first + 1);
  }
}

TEST_F(Sharded, AMirrorThatIsDamagedOrRemovedIsMadeAgain) {
  train_and_publish();
  Workers(*this, 2, kRows, {.cache_dir = folder.path()}).sync();
  const fs::path file = fs::directory_iterator(folder.path())->path() / "model.safetensors";
  std::string content = read_file(file);
  content[content.size() / 2] ^= 1;
  write_file(file, content);
  Workers workers(*this, 3, kColumns, {.cache_dir = folder.path()});
  workers.sync();
  fs::remove_all(file.parent_path());
  train_and_publish();
  workers.sync();
}

TEST_F(Sharded, SplitWorkersGoAroundALostTableAndAChangeOfProfile) {
  train_and_publish(2);
  Workers workers(*this, 2, kColumns, {.cache_dir = folder.path()});
  workers.sync();
  train_and_publish();
  publisher = make_publisher({.resume = true, .profile = Profile::kSliceable});
  train_and_publish();
  workers.sync();
  anchor(train_and_publish().version);
  damage(objects("000000000004-v").back().key);
  workers.sync();
}

TEST_F(Sharded, AFirstLoadThatReadsTheMirrorIsRefusedOnceTheMirrorHasMoved) {
  train_and_publish(3);
  Workers workers(*this, 2, kRows, {.cache_dir = folder.path(), .patch_bytes = 1});
  std::vector<std::shared_ptr<Update>> updates(2);
  workers.ranks.run([&](int rank) { updates[rank] = workers.subscribers[rank].prepare({1}); });
  Workers(*this, 2, kRows, {.cache_dir = folder.path()}).sync(2);
  expect_all_fail<ConflictError>("has moved on from version 1",
                                 workers.ranks.attempt([&](int rank) { updates[rank]->commit(); }));
  workers.sync();
}

TEST_F(Sharded, AnUpdateAboveItsBudgetNeedsNoMirrorInItsCommit) {
  train_and_publish(3);
  Workers workers(*this, 2, kRows, {.cache_dir = folder.path(), .patch_bytes = 1});
  workers.sync(0);
  workers.ranks.run([&](int rank) {
    const std::shared_ptr<Update> older = workers.subscribers[rank].prepare({1});
    workers.subscribers[rank].prepare({2});
    older->commit();
  });
  workers.expect_at(1);
}

TEST_F(Sharded, ACommitThatFailsOnOneRankIsTakenBackOnAll) {
  publisher = make_publisher({.profile = Profile::kSliceable});
  train_and_publish();
  Workers workers(*this, 3, kRows);
  workers.sync();
  train_and_publish();
  expect_all_fail<MismatchError>("something else wrote", workers.ranks.attempt([&](int rank) {
    const std::shared_ptr<Update> update = workers.subscribers[rank].prepare();
    if (rank == 1) std::ranges::fill(workers.models[1]["a"].bytes, 0x7F);
    update->commit();
  }));
  for (const Subscriber& subscriber : workers.subscribers)
    EXPECT_EQ(subscriber.version(), std::nullopt);
  EXPECT_TRUE(workers.holds(0, 0) && workers.holds(2, 0));
  workers.sync();
}

TEST_F(Sharded, WorkersTakeTheNewestVersionThatAllOfThemSee) {
  publisher = make_publisher({.profile = Profile::kSliceable});
  train_and_publish(3);
  Workers workers(*this, 2, kRows);
  workers.links[1]->on_result = [](const Call& call, std::optional<Buffer>& result) {
    if (call.key == "index" || call.key == "manifests/000000000002") result.reset();
  };
  workers.attempt();
  workers.expect_at(1);
  workers.links[1]->on_result = nullptr;
  workers.links[0]->before = HookedStore::fail_once("get", "data/");
  workers.sync();
}

TEST_F(Sharded, WorkersNeverReportTwoVersionsWhicheverExchangeTimesOut) {
  publisher = make_publisher({.profile = Profile::kSliceable});
  train_and_publish();
  Workers workers(*this, 3, kColumns);
  workers.sync();
  bool has_fired = true;
  for (int exchange = 0; std::exchange(has_fired, false); ++exchange) {
    SCOPED_TRACE(exchange);
    train_and_publish(1, 0.001);
    time_out_once(workers.ranks, 1, exchange, has_fired);
    workers.attempt();
    workers.ranks.on_sent = nullptr;
    std::set<std::uint64_t> reported;
    for (int rank = 0; rank < 3; ++rank) {
      const std::optional<std::uint64_t> version = workers.subscribers[rank].version();
      if (!version) continue;
      reported.insert(*version);
      EXPECT_TRUE(workers.holds(rank, *version));
    }
    EXPECT_LE(reported.size(), 1);
    workers.sync();
  }
}

}  // namespace
}  // namespace sparsesync::test
