#include <gmock/gmock.h>

#include "format/keys.h"
#include "maintain/anchors.h"
#include "mirror/mirror_sync.h"
#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

using ::testing::HasSubstr;

class Spans : public StreamFixture {
 protected:
  using Ends = std::set<std::pair<std::uint64_t, std::uint64_t>>;

  void start_from_base(PublisherOptions options = {}) {
    versions[0] = trainer;
    trainer.save(base);
    options.base = base;
    options.upload_base = false;
    publisher = make_publisher(std::move(options));
  }
  // The same few weights move in every step, so a span is much smaller than its deltas.
  Report step(int count = 1) {
    Report report;
    for (int i = 0; i < count; ++i) {
      Buffer& bytes = trainer["a"].bytes;
      for (std::size_t at = 0; at < bytes.size(); at += 64) bytes[at] = random() % 256;
      report = publish();
    }
    return report;
  }
  StreamAdmin tool(bool has_base = false, const std::shared_ptr<Store>& link = nullptr) {
    return StreamAdmin(link ? link : store,
                       {.base = has_base ? std::optional(base) : std::nullopt, .runtime = runtime});
  }
  std::vector<DataRef> listed() {
    StreamReader reader(store);
    return reader.span_list(*reader.head(Deadline()), Deadline()).spans;
  }
  DataRef span(std::uint64_t from, std::uint64_t to) {
    for (const DataRef& one : listed()) {
      if (one.from == from && one.attempt.version == to) return one;
    }
    throw std::logic_error("there is no such span");
  }
  // The deltas and spans whose buckets a sync downloads. An anchor is from itself to itself.
  Ends edges_in(const std::shared_ptr<HookedStore>& link, const std::function<void()>& sync) {
    std::map<Attempt, std::uint64_t> starts;
    for (const DataRef& one : listed()) starts[one.attempt] = one.from.value();
    Ends taken;
    link->after = [&](const Call& call) {
      if (!keys::is_bucket(call.key) || call.key == keys::cuts(keys::attempt_of(call.key).value()))
        return;
      const Attempt attempt = keys::attempt_of(call.key).value();
      const bool is_delta = !attempt.is_side && attempt.version > 0;
      taken.emplace(
          starts.contains(attempt) ? starts[attempt] : attempt.version - (is_delta ? 1 : 0),
          attempt.version);
    };
    sync();
    link->after = nullptr;
    return taken;
  }
  Ends edges_of(Worker& worker, std::uint64_t version) {
    Ends taken = edges_in(worker.link, [&] { worker.sync(version); });
    EXPECT_EQ(worker.subscriber.version(), version);
    EXPECT_EQ(worker.model, versions.at(version));
    return taken;
  }

  const fs::path base = folder / "base.safetensors";
};

TEST_F(Spans, TakeAWorkerOrAMirrorThatIsBehindInAFewHops) {
  step(4);
  Worker worker(*this, stranger());
  worker.sync();
  MirrorSync(store, folder / "mirror", {}).pull(std::nullopt, Deadline());
  step(30);
  EXPECT_EQ(tool().compact().spans.added, 15);
  EXPECT_EQ(tool().compact().spans.added, 0);

  const Ends hops = {{3, 4}, {4, 8}, {8, 16}, {16, 32}, {32, 33}};
  EXPECT_EQ(edges_of(worker, 33), hops);
  const auto link = std::make_shared<HookedStore>(store);
  EXPECT_EQ(
      edges_in(link,
               [&] { MirrorSync(link, folder / "mirror", {}).pull(std::nullopt, Deadline()); }),
      hops);
  EXPECT_EQ(Model::load(folder / "mirror"), trainer);
  Worker restarted(*this, versions[3]);
  EXPECT_EQ(edges_of(restarted, 33), hops);
  EXPECT_EQ(edges_of(worker, 17), (Ends{{0, 0}, {0, 16}, {16, 17}}));
  EXPECT_EQ(audit().spans, 15);
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(Spans, CostAWorkerInStepNothing) {
  step(8);
  Worker worker(*this, stranger());
  worker.sync();
  step();
  tool().compact();
  worker.link->before = [](const Call& call) { EXPECT_NE(call.key, keys::kSpanList); };
  EXPECT_EQ(edges_of(worker, 8), (Ends{{7, 8}}));
}

TEST_F(Spans, LeadFromTheBaseEvenOnceRetentionHasRemovedIt) {
  start_from_base();
  step(4);
  EXPECT_FAILS(MismatchError, "--base", tool().compact());
  step(97);
  tool(true).compact();
  for (const bool collects : {false, true}) {
    if (collects) tool(true).gc(10);
    const Ends hops = {{0, 96}, {96, 100}, {100, 101}};
    Worker loaded(*this, versions[0]);
    EXPECT_EQ(edges_of(loaded, 101), hops);
    Worker empty(*this, stranger(), {.base = base});
    EXPECT_EQ(edges_of(empty, 101), hops);
    EXPECT_LT(empty.link->requests, 90);
    EXPECT_TRUE(tool(true).verify().problems.empty());
  }
  step(27);
  const Compaction done = tool(true).compact();
  EXPECT_FALSE(done.spans.damage);
  EXPECT_GT(done.spans.removed, 0);
  Worker loaded(*this, versions[0]);
  EXPECT_EQ(edges_of(loaded, 128), (Ends{{0, 128}}));
}

TEST_F(Spans, ServeTheSoundTensorsOfAWorkerThatWasOverwritten) {
  step(9);
  Worker worker(*this, stranger());
  worker.sync();
  step(8);
  tool().compact();
  worker.model["b"].bytes[3] ^= 1;
  const std::uint64_t before = worker.link->bytes_read;
  EXPECT_TRUE(edges_of(worker, 16).contains({8, 16}));
  EXPECT_LT(worker.link->bytes_read - before, 2 * kAnchorBytes);
}

TEST_F(Spans, ThatAreDamagedOrLostAreGoneAroundReportedAndRepaired) {
  step(17);
  tool().compact();
  damage(keys::bucket(span(0, 16).attempt, 0, 0));
  store->remove(keys::table(span(8, 16).attempt), Deadline());
  Worker worker(*this, versions[0]);
  EXPECT_EQ(edges_of(worker, 16), (Ends{{0, 16}, {0, 8}, {8, 12}, {12, 16}}));
  EXPECT_THAT(audit().problems,
              ::testing::ElementsAre(HasSubstr("from version 0 to 16"), HasSubstr("--repair")));
  EXPECT_EQ(tool().compact({.repairs = true}).spans.added, 2);
  EXPECT_TRUE(audit().problems.empty());

  damage(keys::kSpanList);
  expect_joiner_reaches(16);
  EXPECT_THAT(audit().problems, ::testing::ElementsAre(HasSubstr("Run 'sparsesync compact'")));
  tool().compact();
  EXPECT_TRUE(audit().problems.empty());
}

TEST_F(Spans, DoNotHideWhyAVersionCannotBeReached) {
  step(36);
  tool().compact();
  gc(20);
  damage(objects("000035-v")[0].key);
  Worker worker(*this, versions[25]);
  EXPECT_FAILS(CorruptError, "000035-v", worker.sync());
}

TEST_F(Spans, ThatAServerRefusesStopNoReader) {
  step(9);
  Worker worker(*this, versions[0]);
  worker.link->before = [](const Call& call) {
    if (call.key == keys::kSpanList) throw StoreError("access was refused");
  };
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
  EXPECT_EQ(stream_at(worker.link).versions().size(), 9);
  EXPECT_TRUE(stream_at(worker.link).verify().problems.empty());
}

TEST_F(Spans, AreBuiltThoughAnAnchorThatIsDueCannotBe) {
  start_from_base();
  train_and_publish(8);
  StreamReader reader(store);
  while (!is_anchor_due(reader, *reader.head(Deadline()), {}, Deadline(), 0.75))
    train_and_publish();
  const Attempt last = reader.head(Deadline())->data.attempt;
  store->remove(keys::bucket(last, 0, 0), Deadline());
  const Compaction done = tool(true).compact({.adds_anchors = true});
  EXPECT_TRUE(done.anchor_damage);
  EXPECT_GE(done.spans.added, 3);
}

TEST_F(Spans, BridgeADeltaThatIsLostLater) {
  step(9);
  tool().compact();
  store->remove(objects("000006-v")[0].key, Deadline());
  expect_joiner_reaches(8);
}

TEST_F(Spans, OfAnotherHistoryAreNeitherUsedNorKept) {
  step(9);
  tool().compact();
  for (std::uint64_t version = 5; version < 9; ++version) {
    store->remove(keys::numbered(keys::kManifests, version), Deadline());
  }
  publisher = make_publisher({.resume = true});
  step(4);
  expect_joiner_reaches(8, {}, versions[0]);
  EXPECT_EQ(audit().spans, 0);
  EXPECT_EQ(tool().compact().spans.added, 2);
  EXPECT_EQ(objects("000008-a").size(), 4);
  EXPECT_EQ(audit().spans, 3);
  Worker worker(*this, versions[0]);
  EXPECT_EQ(edges_of(worker, 8), (Ends{{0, 8}}));
}

TEST_F(Spans, CrossAFullVersionButNotAChangeOfShapes) {
  step(2);
  publish({.full = true});
  step(3);
  const Model other = trainer = Model().add("a", DType::kBF16, {3000}, random);
  publish({.full = true});
  step(6);
  const Compaction done = tool().compact();
  EXPECT_FALSE(done.spans.damage);
  EXPECT_EQ(done.spans.added, 2);
  Worker worker(*this, versions[0]);
  EXPECT_EQ(edges_of(worker, 4), (Ends{{0, 4}}));
  expect_joiner_reaches(12, {}, other);
}

TEST_F(Spans, AreCutLikeTheDeltasSoThatARankTakesItsShare) {
  publisher = make_publisher({.split = Split({{"*", std::vector{1, 2}}})});
  step();
  Model held = stranger();
  const auto link = std::make_shared<HookedStore>(store);
  Subscriber rank(link, open_arrays(slice_of(held, 1, 2, 1)), {.runtime = runtime});
  rank.sync();
  step(16);
  tool().compact();
  EXPECT_EQ(edges_in(link, [&] { rank.sync(); }), (Ends{{0, 16}}));
  Model expected = stranger();
  Subscriber(store, open_arrays(slice_of(expected, 1, 2, 1))).sync();
  EXPECT_EQ(held, expected);
  EXPECT_EQ(rank.version(), 16);
}

TEST_F(Spans, AFollowerDownloadsTheAnchorSeldomAndKeepsTheLadderBounded) {
  step();
  const auto link = std::make_shared<HookedStore>(store);
  int anchor_downloads = 0;
  link->before = [&](const Call& call) {
    anchor_downloads += call.is("get", "000000000000-v") && keys::is_bucket(call.key) ? 1 : 0;
  };
  StreamAdmin follower = tool(false, link);
  for (int i = 0; i < 75; ++i) {
    step(4);
    EXPECT_FALSE(follower.compact().spans.damage);
  }
  EXPECT_LE(anchor_downloads, 1);
  EXPECT_EQ(listed().size(), ladder_up_to(300).size());
  std::size_t side_tables = 0;
  for (const ObjectInfo& object : objects("-table"))
    side_tables += keys::attempt_of(object.key).value().is_side ? 1 : 0;
  EXPECT_EQ(side_tables, listed().size() + store->list("anchors", Deadline()).size());
}

TEST_F(Spans, AFollowerKeepsEveryAnchorOffTheTrainersLink) {
  start_from_base({.keep = 4});
  uplink->before = [](const Call& call) {
    EXPECT_FALSE(call.verb != "remove" && keys::is_bucket(call.key) &&
                 keys::attempt_of(call.key).value().is_side)
        << call.verb;
  };
  StreamAdmin follower = tool(true);
  int anchors = 0;
  for (int i = 0; i < 80; ++i) {
    EXPECT_EQ(train_and_publish(1, 0.1).anchor_bytes, 0);
    const Compaction done = follower.compact({.adds_anchors = true});
    EXPECT_FALSE(done.spans.damage);
    anchors += done.anchor_bytes != 0 ? 1 : 0;
  }
  EXPECT_GE(anchors, 3);
  EXPECT_TRUE(objects("000001-v").empty());
  expect_joiner_reaches(80);
}

}  // namespace
}  // namespace sparsesync::test
