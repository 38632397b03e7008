#include <deque>

#include "support/stream_fixture.h"

namespace sparsesync::test {
namespace {

// An engine of two ranks that knows only the public headers.
class OwnEngine final : public EngineServer {
 public:
  OwnEngine(std::string name, const std::shared_ptr<Store>& store) : name_(std::move(name)) {
    for (Model& model : models) {
      ranks.emplace_back(
          [store, &model] { return std::make_shared<Subscriber>(store, model.open()); });
    }
  }

  [[nodiscard]] std::string name() const override { return name_; }
  std::vector<std::string> ask_ranks(const std::string& request, const Deadline&) override {
    return {ranks[0].answer(request), ranks[1].answer(request)};
  }
  bool is_paused(const Deadline&) override { return paused; }
  void pause(const Deadline&) override { paused = true; }
  void commit(const std::string& request, const Deadline&) override {
    EXPECT_TRUE(paused);
    for (std::size_t rank = 0; rank < committing_ranks; ++rank) ranks[rank].answer(request);
  }
  void clear_caches(const Deadline&) override { cache = models[0]; }
  void label(const std::string& text, const Deadline&) override { shown = text; }
  void resume(const Deadline&) override { paused = false; }

  std::vector<Model> models{2, Model::typical(999)};
  std::deque<EngineRank> ranks;
  std::size_t committing_ranks = 2;
  bool paused = false;
  Model cache;
  std::string shown;

 private:
  std::string name_;
};

class Following : public StreamFixture {
 protected:
  void expect_serves(const OwnEngine& engine, std::uint64_t version) {
    EXPECT_EQ(engine.models, std::vector(2, versions.at(version)));
    EXPECT_EQ(engine.cache, versions.at(version));
    EXPECT_EQ(engine.shown, std::to_string(version));
    EXPECT_FALSE(engine.paused);
  }

  std::shared_ptr<OwnEngine> one = std::make_shared<OwnEngine>("one", store);
  std::shared_ptr<OwnEngine> two = std::make_shared<OwnEngine>("two", store);
  Follower follower{store, {one, two}, {.max_paused = 1}};
};

TEST_F(Following, AnotherEngineGoesForwardAndBack) {
  train_and_publish(4);
  EXPECT_FALSE(follower.is_ready());
  for (const std::uint64_t version : {0U, 1U, 3U, 2U}) {
    EXPECT_EQ(follower.sync(version), version);
    expect_serves(*one, version);
    expect_serves(*two, version);
  }
  EXPECT_TRUE(follower.is_ready());
}

TEST_F(Following, ACommitThatMissesARankLeavesOnlyThatServerPausedAndUnverified) {
  train_and_publish(2);
  follower.sync(0);
  one->committing_ranks = 1;
  EXPECT_FAILS(StoreError, "stays paused", follower.sync());
  EXPECT_TRUE(one->paused);
  EXPECT_EQ(one->shown, "unverified");
  EXPECT_FALSE(follower.is_ready());
  expect_serves(*two, 1);

  one->committing_ranks = 2;
  Follower(store, {one}).sync();
  expect_serves(*one, 1);
}

TEST_F(Following, ARankThatForgetsItsWeightsGetsTheVersionAgain) {
  publish();
  follower.sync();
  one->ranks[1].forget_weights();
  one->models[1].copy_from(stranger());
  follower.sync();
  expect_serves(*one, 0);
}

TEST_F(Following, ARankWithoutWeightsIsNotReadAndItsServerIsNotPaused) {
  train_and_publish(2);
  follower.sync(0);
  one->ranks[0].set_memory(EngineMemory::kNoWeights);
  EXPECT_FAILS(StoreError, "asleep", follower.sync());
  expect_serves(*one, 0);
  one->ranks[0].set_memory(EngineMemory::kAll);
  follower.sync();
  expect_serves(*one, 1);
}

TEST_F(Following, BadArgumentsAreNamed) {
  EXPECT_THROW(Follower(store, {}), std::invalid_argument);
  EXPECT_THROW(Follower(store, {one}, {.max_paused = 0}), std::invalid_argument);
  EXPECT_THROW(one->ranks[0].answer("[1"), std::invalid_argument);
}

}  // namespace
}  // namespace sparsesync::test
