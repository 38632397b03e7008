#include "support/stream_fixture.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

// Hands over one whole tensor at a time, in memory that it frees for the next, as a gather does.
class GatheredTensors final : public Source {
 public:
  explicit GatheredTensors(Model model) : rest_(std::move(model)) { take_next(); }

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return open_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return open_->read(shard, box, scratch);
  }
  bool advance() override { return take_next(); }
  [[nodiscard]] bool is_one_pass() const override { return true; }

 private:
  bool take_next() {
    if (rest_.tensors().empty()) return false;
    current_ = {};
    current_.tensors().insert(rest_.tensors().extract(rest_.tensors().begin()));
    open_ = current_.open();
    return true;
  }

  Model rest_;
  Model current_;
  std::shared_ptr<Source> open_;
};

using Gathered = StreamFixture;

TEST_F(Gathered, RanksShareOutTheTensorsAndFailTogetherIfOneLacksItsShare) {
  trainer.add("large", DType::kBF16, {4099, 512}, random);
  Ranks ranks(3);
  std::vector<std::unique_ptr<Publisher>> publishers(3);
  ranks.run([&](int rank) {
    publishers[rank] =
        std::make_unique<Publisher>(store, PublisherOptions{.group = ranks.group(rank)});
  });
  const auto publish_without = [&](const std::string& name) {
    return ranks.attempt([&](int rank) {
      Model mine = trainer;
      if (rank == 1) mine.tensors().erase(name);
      GatheredTensors tensors(std::move(mine));
      publishers[rank]->publish(tensors);
    });
  };
  Model follower = trainer;
  Subscriber subscriber(store, follower.open());
  for (std::uint64_t version = 0; version < 3; ++version) {
    trainer.train(random);
    for (const std::exception_ptr& failure : publish_without("large"))
      EXPECT_FAILS(MismatchError, "large", if (failure) std::rethrow_exception(failure));
    EXPECT_EQ(publish_without(""), std::vector<std::exception_ptr>(3));
    EXPECT_EQ(subscriber.sync()->info().version, version);
    EXPECT_EQ(follower, trainer);
  }
}

}  // namespace
}  // namespace sparsesync::test
