#include <gmock/gmock.h>

#include "format/keys.h"
#include "mirror/mirror_sync.h"
#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

class Histories : public StreamFixture {
 protected:
  using Backup = std::map<std::string, Buffer>;

  Backup back_up(const std::vector<const char*>& folders = {"manifests", "data", "meta", "anchors",
                                                            "epochs", "spans"}) {
    Backup backup;
    for (const char* name : folders) {
      for (const ObjectInfo& object : store->list(name, Deadline())) {
        backup[object.key] = store->get(object.key, {0, object.bytes}, Deadline()).value();
      }
    }
    return backup;
  }
  void restore(const Backup& backup) {
    publisher.reset();
    delete_stream();
    for (const auto& [key, bytes] : backup) store->put(key, bytes, Deadline());
  }
  void resume(PublisherOptions options = {}) {
    options.resume = true;
    publisher = make_publisher(std::move(options));
  }
  static std::string manifest_key(std::uint64_t version) {
    return keys::numbered(keys::kManifests, version);
  }
};

TEST_F(Histories, WorkersAndMirrorsThatWereAheadFollowARestoredStoreAtOnceWhenItIsResumed) {
  train_and_publish(3);
  const Backup backup = back_up();
  train_and_publish(5);
  Worker worker(*this, stranger());
  worker.sync();
  const Deadline deadline({}, runtime);
  MirrorSync(store, folder / "mirror", {}).pull(std::nullopt, deadline);
  restore(backup);
  resume();
  for (int step = 0; step < 7; ++step) {
    const Report report = train_and_publish();
    worker.sync();
    EXPECT_EQ(worker.subscriber.version(), report.version);
    EXPECT_EQ(worker.model, trainer);
    MirrorSync(store, folder / "mirror", {}).pull(std::nullopt, deadline);
    EXPECT_EQ(Model::load(folder / "mirror"), trainer);
  }
}

TEST_F(Histories, AStoreThatStaysBehindForAMinuteIsBelieved) {
  train_and_publish(3);
  const Backup backup = back_up();
  resume();
  train_and_publish(5);
  Worker worker(*this, stranger());
  worker.sync();
  restore(backup);
  resume();
  train_and_publish();
  EXPECT_EQ(worker.subscriber.sync({.wait = Seconds(50)}), nullptr);
  EXPECT_EQ(worker.subscriber.sync({.wait = Seconds(50)})->info().version, 3);
  EXPECT_EQ(worker.model, trainer);
}

TEST_F(Histories, AManifestThatWasReadBeyondTheHeadIsReadAgain) {
  train_and_publish(3);
  const Backup backup = back_up();
  StreamReader reader(store);
  reader.head(Deadline());
  train_and_publish();
  reader.manifest(3, Deadline());
  restore(backup);
  resume();
  const Report other = train_and_publish();
  train_and_publish();
  reader.head(Deadline());
  EXPECT_EQ(reader.manifest(3, Deadline())->digest, other.digest);
}

TEST_F(Histories, AMirrorNeverStandsInForAVersionWithAnotherOfItsNumber) {
  train_and_publish(3);
  const Backup backup = back_up();
  train_and_publish();
  const ManifestPtr taken_back = stream_at(store).newest();
  MirrorSync mirror(store, folder / "mirror", {});
  const Deadline deadline({}, runtime);
  restore(backup);
  EXPECT_FAILS(NotFoundError, "version 3", mirror.pull_exactly(taken_back, deadline));
  resume();
  train_and_publish();
  mirror.pull(3, deadline);
  EXPECT_FAILS(NotFoundError, "version 3", mirror.pull_exactly(taken_back, deadline));
  mirror.pull_exactly(stream_at(store).newest(), deadline);
  EXPECT_EQ(Model::load(folder / "mirror"), trainer);
}

TEST_F(Histories, AResumeOnACopyThatLacksDataAddsAnAnchorAndSaysSo) {
  train_and_publish(4);
  Backup copy = back_up();
  Worker worker(*this, trainer);
  train_and_publish();
  copy.merge(back_up({"manifests"}));
  restore(copy);
  resume();
  const Report report = publish();
  EXPECT_THAT(report.warning, ::testing::HasSubstr("version 4 lacks some of its objects"));
  EXPECT_GT(report.anchor_bytes, kAnchorBytes);
  EXPECT_EQ(train_and_publish().warning, "");
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
  expect_joiner_reaches(6);
}

TEST_F(Histories, AResumeNoticesEveryKindOfGapAndNothingElse) {
  train_and_publish(3);
  const Backup common = back_up();
  train_and_publish(2);
  const Backup other = back_up();
  restore(common);
  resume();
  train_and_publish(3);
  const Backup whole = back_up();
  const std::vector<std::pair<std::string, std::function<void()>>> cases = {
      {"", [] {}},
      {"", [&] { anchor(4), damage(manifest_key(2)); }},
      {"version 0 lacks", [&] { store->put(objects("000000-v")[0].key, {}, Deadline()); }},
      {"manifests/000000000002", [&] { damage(manifest_key(2)); }},
      {"different histories",
       [&] { store->put(manifest_key(4), other.at(manifest_key(4)), Deadline()); }}};
  for (const auto& [words, spoil] : cases) {
    restore(whole);
    spoil();
    resume();
    const Report report = publish();
    EXPECT_THAT(report.warning, ::testing::HasSubstr(words));
    EXPECT_EQ(report.anchor_bytes == 0, words.empty()) << report.warning;
    expect_joiner_reaches(report.version);
  }
}

TEST_F(Histories, ADamagedNewestManifestCanBeDeleted) {
  train_and_publish(4);
  Worker worker(*this, stranger());
  worker.sync();
  damage(manifest_key(3));
  EXPECT_FAILS(CorruptError, "delete it and resume the trainer", resume());
  store->remove(manifest_key(3), Deadline());
  resume();
  EXPECT_EQ(train_and_publish().version, 3);
  worker.sync();
  EXPECT_EQ(worker.model, trainer);
  expect_joiner_reaches(3);
}

TEST_F(Histories, ADamagedManifestThatNobodyNeedsStopsNothing) {
  train_and_publish(3);
  anchor(2);
  publish({.full = true});
  train_and_publish();
  damage(manifest_key(1));
  damage(manifest_key(2));
  resume({.keep = 4});
  for (int step = 0; step < 3; ++step) EXPECT_EQ(train_and_publish().warning, "");
  EXPECT_EQ(stream_at(store).versions().size(), 6);
  EXPECT_TRUE(objects("000000-v").empty());
  gc(2);
  expect_joiner_reaches(7);
}

TEST_F(Histories, CollectingFreesWhatItCanBeforeItWrites) {
  train_and_publish(6);
  anchor(2);
  const auto full = std::make_shared<HookedStore>(store);
  full->before = [](const Call& call) {
    if (call.verb == "put" || call.verb == "create") throw StoreError("no space left");
  };
  EXPECT_FAILS(StoreError, "no space left", gc(2, full));
  EXPECT_TRUE(objects("000000-v").empty());
  expect_joiner_reaches(5);
}

TEST_F(Histories, APublishWithKeepListsTheDataOnlyWhenSomethingIsDue) {
  publisher = make_publisher({.keep = 3});
  publish();
  int listings = 0;
  uplink->before = [&](const Call& call) { listings += call.is("list", "data") ? 1 : 0; };
  train_and_publish(10);
  EXPECT_EQ(listings, 0);
  anchor(10);
  train_and_publish(10);
  EXPECT_EQ(listings, 1);
  EXPECT_TRUE(objects("000009-v").empty());
}

TEST_F(Histories, AnEmptyMirrorLooksNoFurtherBackThanTheNewestAnchor) {
  train_and_publish(40);
  anchor(39);
  const auto link = std::make_shared<HookedStore>(store);
  MirrorSync(link, folder / "mirror", {}).pull(std::nullopt, Deadline());
  EXPECT_EQ(Model::load(folder / "mirror"), trainer);
  EXPECT_LT(link->requests, 15);
}

// The model is tiny, so both lengths have had anchors and collections.
TEST(LongHistories, CostAPublishAJoinAndATakeOverNoMoreRequests) {
  constexpr int kWindow = 100;
  Random random(1);
  Model model = Model().add("w", DType::kBF16, {1024}, random);
  const auto runtime = std::make_shared<VirtualRuntime>();
  const auto link = std::make_shared<HookedStore>(make_memory_store("the store"));
  const PublisherOptions options{.resume = true, .keep = 8, .threads = 1, .runtime = runtime};
  auto publisher = std::make_unique<Publisher>(link, options);
  const auto publish = [&] {
    model["w"].bytes = random_bytes(2048, random);
    publisher->publish(*model.open());
  };
  const auto requests_of = [&](const std::function<void()>& action) {
    link->requests = 0;
    action();
    return link->requests.load();
  };
  // The most that each takes in a window of versions, since it depends on the last anchor's age.
  const auto costs = [&] {
    std::array<std::uint64_t, 3> most{};
    for (int i = 0; i < kWindow / 2; ++i) {
      most[0] = std::max(most[0], requests_of(publish));
      Model joiner = Model().add("w", DType::kBF16, {1024}, random);
      most[1] = std::max(most[1], requests_of([&] {
                           Subscriber(link, joiner.open(), {.runtime = runtime}).sync();
                         }));
      EXPECT_EQ(joiner, model);
      most[2] = std::max(most[2], requests_of([&] {
                           publisher = std::make_unique<Publisher>(link, options);
                           publish();
                         }));
    }
    return most;
  };
  for (int i = 0; i < 200 - kWindow; ++i) publish();
  const auto early = costs();
  for (int i = 200; i < 20'000 - kWindow; ++i) publish();
  const auto late = costs();
  for (std::size_t i = 0; i < early.size(); ++i) EXPECT_LE(late.at(i), early.at(i)) << i;
}

TEST(Polling, SlowsDownWhileNothingComesAndSpeedsUpAgain) {
  const auto runtime = std::make_shared<VirtualRuntime>();
  HookedStore store(make_memory_store("the store"));
  PollPace pace(Seconds(0.1));
  const auto requests_in = [&](Seconds time) {
    store.requests = 0;
    poll_for(store, "a", time, pace, Deadline({}, runtime));
    return store.requests.load();
  };
  EXPECT_GE(requests_in(Seconds(1)), 10);
  EXPECT_LT(requests_in(Seconds(300)), 360);
  store.put("a", {}, Deadline());
  requests_in(Seconds(1));
  store.remove("a", Deadline());
  EXPECT_GE(requests_in(Seconds(1)), 10);
}

}  // namespace
}  // namespace sparsesync::test
