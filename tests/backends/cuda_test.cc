#include "backend/cuda/queue.h"
#include "backend/cuda/self_check.h"
#include "backend/residence.h"
#include "support/placed_stream.h"

// What the CUDA back end costs, and how it shares a device.
namespace sparsesync::test {
namespace {

emulator::Counts counts_of(const std::function<void()>& call) {
  const emulator::Counts before = emulator::counts();
  call();
  const emulator::Counts& after = emulator::counts();
  return {after.launches - before.launches, after.waits - before.waits,
          after.bus_bytes - before.bus_bytes};
}

std::vector<PublisherOptions> every_baseline() {
  return {{}, {.snapshot = SnapshotPlace::kDevice}, {.tracker = std::make_shared<Tracker>()}};
}

TEST(Cuda, MovesUnderThreePercentOfTheModelInStepAndCountsItTruly) {
  for (const PublisherOptions& options : every_baseline()) {
    PlacedTrainer trainer(Model::typical(0, 1024), kOnDevice, options);
    PlacedWorker worker(trainer.store, Model::typical(1, 1024), kOnDevice);
    const std::uint64_t model_bytes = trainer.publish().dense_bytes;
    EXPECT_LT(worker.subscriber.sync()->info().bus_bytes, model_bytes * 103 / 100);
    Report report;
    const emulator::Counts publishing = counts_of([&] {
      trainer.step();
      report = trainer.publish();
    });
    std::shared_ptr<Update> update;
    const emulator::Counts syncing = counts_of([&] { update = worker.subscriber.sync(); });
    EXPECT_GT(report.changed * 100, report.elements);
    EXPECT_EQ(report.bus_bytes, publishing.bus_bytes);
    EXPECT_EQ(update->info().bus_bytes, syncing.bus_bytes);
    EXPECT_LT(syncing.bus_bytes, model_bytes * 3 / 100);
    const bool streams_snapshot = !options.tracker && options.snapshot == SnapshotPlace::kHost;
    EXPECT_LT(publishing.bus_bytes, model_bytes * (streams_snapshot ? 107 : 3) / 100);
  }
}

TEST(Cuda, ReplaysAChainWithoutMovingTheWeights) {
  PlacedTrainer trainer(Model::typical(0, 1024), kOnHost);
  PlacedWorker worker(trainer.store, trainer.model, kOnDevice);
  const std::uint64_t model_bytes = trainer.publish().dense_bytes;
  for (int step = 0; step < 3; ++step) {
    trainer.step();
    trainer.publish();
  }
  EXPECT_LT(worker.subscriber.sync()->info().bus_bytes, model_bytes * 6 / 100);
  EXPECT_EQ(worker.holds(), trainer.model);
}

TEST(Cuda, CommitsInOneLaunchAndOneWaitForEachDeviceHoweverManyTensors) {
  for (const int tensors : {20, 20'000}) {
    Random random(1);
    std::array<Model, 2> halves;
    for (int i = 0; i < tensors; ++i) {
      halves[2 * i / tensors].add(std::to_string(100'000 + i),
                                  i % 3 == 0 ? DType::kF32 : DType::kBF16, {24}, random);
    }
    std::array<Model, 2> followers = halves;
    std::array<Placed, 2> placed = {Placed(followers[0], 0), Placed(followers[1], 1)};
    std::vector<Shard> all = halves[0].shards();
    for (Shard& shard : halves[1].shards()) all.push_back(shard);
    std::vector<DeviceShard> on_devices = placed[0].shards();
    for (const DeviceShard& shard : placed[1].shards()) on_devices.push_back(shard);
    const std::shared_ptr<Store> store = make_memory_store("the store");
    Publisher publisher(store);
    publisher.publish(*open_arrays(all));
    for (Shard& shard : all) ++*static_cast<std::uint8_t*>(shard.view.data);
    publisher.publish(*open_arrays(all));

    const std::shared_ptr<Update> update =
        Subscriber(store, open_device_arrays(on_devices)).prepare();
    const emulator::Counts committing = counts_of([&] { update->commit(); });
    EXPECT_EQ(committing.launches, 2);
    EXPECT_EQ(committing.waits, 2);
    EXPECT_EQ(committing.bus_bytes, 0);
    for (Placed& half : placed) half.pull();
    EXPECT_TRUE(followers == halves);
  }
}

TEST(Cuda, CommitsAfterWhatAnEngineHasQueuedOnAnyStream) {
  PlacedTrainer trainer(Model::typical(), kOnHost);
  PlacedWorker worker(trainer.store, Model::typical(1), kOnDevice);
  trainer.publish();
  const std::shared_ptr<Update> update = worker.subscriber.prepare();
  Buffer seen;
  void* engine = emulator::make_stream(0);
  emulator::enqueue(engine, [&] {
    const std::uint8_t* cells = emulator::bytes_at(worker.placed.shards()[0].shard.view.data);
    seen.assign(cells, cells + worker.model["a"].bytes.size());
  });
  update->commit();
  emulator::finish(engine);
  EXPECT_TRUE(seen == Model::typical(1)["a"].bytes);
}

TEST(Cuda, WaitsForEveryStreamWhereTheDriverCannotRecordThem) {
  cuda::Driver older = cuda::load_driver(true);
  older.record_context.function = nullptr;
  cuda::Device device(older, 0, {});
  bool has_run = false;
  emulator::enqueue(emulator::make_stream(0), [&] { has_run = true; });
  cuda::Queue(device).follow_all_streams();
  EXPECT_TRUE(has_run);
}

TEST(Cuda, LeavesAnotherThreadsGraphCaptureAlone) {
  const EmulatorSettings capturing({.is_capturing = true});
  PlacedTrainer trainer(Model::typical(), kOnHost);
  PlacedWorker worker(trainer.store, Model::typical(1), kOnDevice, {.threads = 2});
  trainer.publish();
  EXPECT_EQ(worker.subscriber.prepare()->info().backend, "cuda");
}

TEST(Cuda, GoesOnWithNoRoomOnTheDevice) {
  const EmulatorSettings full({.device_room_bytes = 0});
  for (const PublisherOptions& options : every_baseline()) {
    PlacedTrainer reference(Model::typical(), kOnHost);
    PlacedTrainer trainer(Model::typical(), kOnDevice, options);
    PlacedWorker worker(trainer.store, Model::typical(1), kOnDevice);
    for (int version = 0; version < 3; ++version) {
      reference.step();
      reference.publish();
      trainer.step();
      const bool warns = version == 0 && options.snapshot == SnapshotPlace::kDevice;
      EXPECT_EQ(trainer.publish().warning.starts_with("a GPU has no room"), warns);
      EXPECT_TRUE(worker.subscriber.sync()->info().undoable);
      EXPECT_EQ(worker.holds(), trainer.model);
    }
    EXPECT_TRUE(data_in(*trainer.store) == data_in(*reference.store));
  }
}

TEST(Cuda, LosesNothingWhicheverAllocationIsTheFirstToFail) {
  const std::uint64_t held_bytes = emulator::counts().device_bytes;
  for (const PublisherOptions& options : every_baseline()) {
    PlacedTrainer trainer(Model::typical(0, 8), kOnDevice, options);
    PlacedWorker worker(trainer.store, trainer.model, kOnDevice);
    trainer.publish();
    bool has_failed = true;
    std::uint64_t allowed = 0;
    for (; has_failed; ++allowed) {
      const Model before = worker.holds();
      try {
        const EmulatorSettings scarce({.allocations_left = allowed});
        trainer.step();
        trainer.publish();
        worker.subscriber.sync();
        has_failed = false;
      } catch (const Error& error) {
        EXPECT_TRUE(std::string(error.what()).starts_with("there is no room")) << error.what();
        EXPECT_EQ(worker.holds(), before);
      }
      EXPECT_FALSE(trainer.publish().full);
      worker.subscriber.sync();
      EXPECT_EQ(worker.holds(), trainer.model);
    }
    EXPECT_GT(allowed, 4);
  }
  EXPECT_EQ(emulator::counts().device_bytes, held_bytes);
}

// Each update and each step finds the weights somewhere else.
TEST(Cuda, FollowsWeightsFromDeviceToDeviceAndToTheHost) {
  class Moving final : public Target, public Resident {
   public:
    void move_to(Model& model, Where where) {
      if (placed_) placed_->pull();
      placed_.emplace(model, where);
    }
    [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return now().shards(); }
    Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
      return now().read(shard, box, scratch);
    }
    std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
      return now().write(patches, direction);
    }
    [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override {
      return residence_of(now(), shard);
    }
    [[nodiscard]] std::uint64_t window_cells() const override { return UINT64_MAX; }

   private:
    [[nodiscard]] Target& now() const { return *placed_->target(); }

    std::optional<Placed> placed_;
  };
  const std::array<Where, 5> places = {0, 0, 1, kOnHost, 1};
  for (const PublisherOptions& options : every_baseline()) {
    PlacedTrainer reference(Model::typical(), kOnHost);
    const std::shared_ptr<Store> store = make_memory_store("the store");
    Publisher publisher(store, options);
    Model follower = Model::typical(1);
    const auto worker = std::make_shared<Moving>();
    Subscriber subscriber(store, worker);
    for (std::size_t i = 0; i + 1 < places.size(); ++i) {
      for (const Where where : {places[i + 1], places[i]}) {
        if (options.tracker)
          options.tracker->begin_step(*Placed(reference.model, places[i + 1]).target());
        reference.step();
        if (options.tracker) options.tracker->end_step(*Placed(reference.model, where).target());
      }
      reference.publish();
      publisher.publish(*Placed(reference.model, places[i + 1]).target());
      worker->move_to(follower, places[i]);
      const std::shared_ptr<Update> update = subscriber.prepare();
      worker->move_to(follower, places[i + 1]);
      update->commit();
      worker->move_to(follower, kOnHost);
      EXPECT_EQ(follower, reference.model);
    }
    EXPECT_TRUE(data_in(*store) == data_in(*reference.store));
  }
}

TEST(Cuda, RefusesADeviceThatFailsItsSelfCheck) {
  cuda::Device device(cuda::load_driver(true), 0, {});
  cuda::check_against_host(device);
  // The others leave garbage that the host would take for sizes.
  for (const char* kernel : {"copy_cells", "list_changes", "step_changes", "write_changes"}) {
    const EmulatorSettings broken({.skipped_kernel = kernel});
    EXPECT_FAILS(UnsupportedError, "in a self-check", cuda::check_against_host(device)) << kernel;
  }
}

TEST(Cuda, SaysWhyItCannotTakeSomeMemory) {
  Model model = Model::typical();
  const Placed placed(model, kOnDevice);
  DeviceShard shard = placed.shards()[0];
  shard.device = emulator::kDevices;
  EXPECT_FAILS(UnsupportedError, "GPU 2: CUDA error 101 in cuDeviceGet",
               open_device_arrays({shard}));
  shard.device = 0;
  shard.shard.view.data = static_cast<std::uint8_t*>(shard.shard.view.data) + 1;
  EXPECT_FAILS(UnsupportedError, "must be aligned", open_device_arrays({shard}));
}

}  // namespace
}  // namespace sparsesync::test
