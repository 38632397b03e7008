#include "relay/relay.h"

#include "base/secrets.h"
#include "format/keys.h"
#include "relay/served_folder.h"
#include "relay/server.h"
#include "support/stream_fixture.h"

// tests/python has the relay's behaviour. This runs its threads and parsers under the sanitizers.
namespace sparsesync::test {
namespace {

class Serving {
 public:
  explicit Serving(ObjectSource& objects)
      : thread_([this, &objects](const std::stop_token& stop) {
          EXPECT_THROW(server_.run(objects, Deadline({.stop = stop})), TimeoutError);
        }) {}

  [[nodiscard]] std::shared_ptr<Store> client() const {
    return open_store(server_.url(), {{"token", "secret"}});
  }

 private:
  Server server_{{.listen = "127.0.0.1:0", .token = "secret"}};
  std::jthread thread_;
};

class Relaying : public StreamFixture {};

TEST_F(Relaying, WorkersFollowThroughARelayThatAsksForEachPayloadOnce) {
  constexpr std::uint64_t kLast = 12;
  runtime = system_runtime();
  publisher = make_publisher({.bucket_bytes = 8192}, open_store(folder / "store"));
  publish();
  ServedFolder served(folder / "store");
  const Serving origin(served);
  const auto link = std::make_shared<HookedStore>(origin.client());
  link->lanes = 2;
  std::mutex mutex;
  std::map<std::string, int> crossings;
  link->on_result = [&](const Call& call, const std::optional<Buffer>& bytes) {
    const std::lock_guard lock(mutex);
    if (call.is("get", "data/") && bytes && bytes->size() > 1) ++crossings[call.key];
  };
  std::vector<Model> models(4, stranger());
  {
    Relay relay(folder / "relay", link, {}, [](std::string_view) {});
    const Serving site(relay);
    std::vector<std::jthread> workers;
    workers.reserve(models.size());
    for (Model& model : models) {
      workers.emplace_back([&] {
        Subscriber subscriber(site.client(), model.open());
        while (subscriber.version() != kLast) subscriber.sync({.wait = Seconds(60)});
      });
    }
    train_and_publish(kLast, 0.5);
  }
  for (const Model& model : models) EXPECT_EQ(model, trainer);
  EXPECT_FALSE(crossings.empty());
  for (const auto& [key, count] : crossings) EXPECT_EQ(count, 1) << key;
}

class EmptiedCache : public StreamFixture {
 protected:
  void SetUp() override {
    publish();
    cache = open_cache();
    fs::remove_all(path);
  }
  std::unique_ptr<Cache> open_cache() {
    return std::make_unique<Cache>(path, store, [](std::string_view) {});
  }

  const fs::path path = folder / "relay";
  const std::string key = keys::numbered(keys::kManifests, 0);
  std::unique_ptr<Cache> cache;
};

TEST_F(EmptiedCache, IsLockedAgainBeforeItIsFilled) {
  EXPECT_TRUE(cache->fetch_now(key, Deadline()));
  EXPECT_TRUE(cache->find(key));
  EXPECT_FALSE(is_abandoned_cache(path));
  EXPECT_FAILS(ConflictError, "another relay", open_cache());
}

TEST_F(EmptiedCache, IsNotFilledWhileAnotherRelayHasIt) {
  std::unique_ptr<Cache> other = open_cache();
  EXPECT_TRUE(cache->fetch_now(key, Deadline()));
  EXPECT_FALSE(other->find(key));
  other.reset();
  EXPECT_TRUE(cache->fetch_now(key, Deadline()));
  EXPECT_FALSE(is_abandoned_cache(path));
}

TEST(Secrets, AreLeftOutOfEveryUrlInAText) {
  EXPECT_EQ(hide_secrets("GET https://me:pw@host:1/a?sig=x in 2s, s3://k:a/b?c@bucket/run"),
            "GET https://host:1/a in 2s, s3://bucket/run");
  EXPECT_EQ(hide_secrets("http://token@host/run@2 me@host what?"),
            "http://host/run@2 me@host what?");
  EXPECT_EQ(hide_secrets("http://host:80/run@2?sig=a@b"), "http://host:80/run@2");
}

}  // namespace
}  // namespace sparsesync::test
