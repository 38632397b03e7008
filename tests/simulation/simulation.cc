#include "simulation/simulation.h"

#include <array>

#include "base/fail.h"
#include "base/json.h"
#include "simulation/flaky_store.h"
#include "sparsesync/sparsesync.h"
#include "store/builtin.h"
#include "stream/anchors.h"
#include "stream/keys.h"
#include "stream/retention.h"
#include "support/virtual_runtime.h"

namespace sparsesync::test {
namespace {

constexpr int kSteps = 120;

class SimulatedRun {
 public:
  SimulatedRun(std::uint64_t seed, const fs::path& saved_base)
      : random_(seed),
        runtime_(std::make_shared<VirtualRuntime>(seed)),
        network_(truth_, *runtime_, random_),
        keep_(1 + random_() % 4),
        publisher_options_{.resume = true, .bucket_bytes = 1024, .runtime = runtime_} {
    network_.interleave = [this] { step(); };
    if (one_in(3)) publisher_options_.base = saved_base;
    if (publisher_options_.base) publisher_options_.upload_base = one_in(2);
    if (one_in(2)) publisher_options_.keep = keep_;
    if (one_in(4)) publisher_options_.profile = Profile::kSliceable;
  }

  Tally run() {
    for (int i = 0; i < kSteps; ++i) step();
    network_.heal();
    require_convergence();
    for (const auto& [fault, count] : network_.faults()) tally_["fault: " + fault] = count;
    return tally_;
  }

 private:
  struct Process {
    bool is_busy = false;
  };
  struct Trainer : Process {
    Model model = simulated_base();
    std::unique_ptr<Publisher> publisher;
  };
  struct Worker : Process {
    Model model = simulated_base();
    std::unique_ptr<Subscriber> subscriber;
    std::shared_ptr<Update> update;
    std::shared_ptr<Update> earlier_update;
    bool is_overwritten = false;  // Since it was last verified.
    std::uint64_t least_version = 0;
  };

  bool one_in(std::uint64_t n) { return random_() % n == 0; }
  CallOptions call() {
    return {network_.is_healed() || one_in(2) ? std::nullopt : std::optional(Seconds(10))};
  }

  template <typename... Args>
  static void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
    if (!holds) fail<std::logic_error>(format, std::forward<Args>(args)...);
  }

  void step() {
    const std::uint64_t choice = random_() % 20;
    if (choice < 8) {
      // The second trainer takes over now and then, as a restart elsewhere would.
      if (one_in(12)) std::swap(active_trainer_, other_trainer_);
      Trainer& trainer = one_in(8) ? *other_trainer_ : *active_trainer_;
      if (!act(trainer, [&] { train(trainer); })) trainer.publisher.reset();
    } else if (choice < 18) {
      Worker& worker = workers_.at(random_() % workers_.size());
      if (!act(worker, [&] { work(worker); })) restart(worker);
    } else if (has_busy_operator_ || one_in(10)) {
      Process& tool = tools_.at(choice % 2);
      act(tool, [&] { run_tool(one_in(2)); });
    }
    for (Worker& worker : workers_) check(worker);
  }

  // False if the process has to start anew.
  bool act(Process& process, const std::function<void()>& action) {
    if (std::exchange(process.is_busy, true)) return true;
    bool survives = true;
    try {
      action();
    } catch (const Killed&) {
      survives = false;
    } catch (const ConflictError&) {
      ++tally_["conflicts"];
      survives = one_in(2);
    } catch (const UnsupportedError& error) {
      require(false, "{}", error.what());
    } catch (const Error&) {
      ++tally_["errors"];
    }
    process.is_busy = false;
    return survives;
  }

  void train(Trainer& trainer) {
    if (!trainer.publisher) {
      if (one_in(2)) trainer.model.copy_from(attempts_.at(random_() % attempts_.size()));
      trainer.publisher =
          std::make_unique<Publisher>(network_.connect(), publisher_options_, call());
      ++tally_["publisher starts"];
    }
    if (!one_in(8)) trainer.model.train(random_, one_in(3) ? 1 : 0.01, "frozen");
    if (!has_busy_operator_ && one_in(3)) {
      Buffer& bytes = trainer.model["b"].bytes;
      bytes = random_bytes(bytes.size(), random_);
    }
    const std::size_t attempt = attempts_.size();
    attempts_.push_back(trainer.model);
    const Report report = trainer.publisher->publish(
        *trainer.model.open(), {.metadata = fmt::format(R"({{"attempt":{}}})", attempt),
                                .full = one_in(40),
                                .call = call()});
    require(attempt_of(report.version) == attempt, "version {} is another's", report.version);
    require(acknowledged_.emplace(report.version, attempt).second, "version {} came twice",
            report.version);
    ++tally_["versions"];
    tally_["anchors by cost"] += report.anchor_bytes != 0 ? 1 : 0;
  }

  void restart(Worker& worker) {
    worker.update.reset();
    worker.earlier_update.reset();
    worker.subscriber.reset();
    worker.least_version = 0;
    if (one_in(3)) worker.model.train(random_, 1);
  }

  void work(Worker& worker) {
    if (!worker.subscriber) {
      SubscriberOptions options{.runtime = runtime_};
      if (!publisher_options_.upload_base || one_in(2)) options.base = publisher_options_.base;
      if (one_in(4)) options.patch_bytes = 0;
      worker.subscriber =
          std::make_unique<Subscriber>(network_.connect(), worker.model.open(), options);
    }
    const std::uint64_t choice = random_() % 16;
    if (choice == 0) return overwrite(worker);
    if (choice == 1 && worker.update && worker.update->info().undoable) {
      worker.least_version = 0;
      return worker.update->undo();
    }
    if (choice == 2 && worker.earlier_update) return worker.earlier_update->commit();
    if (choice < 5 && worker.update) return worker.update->commit();
    SyncOptions options{.wait = Seconds(one_in(8) ? 0.1 : 0), .call = call()};
    if (choice == 5) options = {random_() % (acknowledged_.size() + 1), Seconds(0.1), call()};
    std::shared_ptr<Update> update = prepare(worker, options);
    if (!update) return;
    if (options.version) worker.least_version = 0;
    worker.earlier_update = std::exchange(worker.update, std::move(update));
    if (options.version) {
      std::exchange(worker.update, nullptr)->commit();
    } else if (!one_in(4)) {
      worker.update->commit();
    }
    ++tally_["updates"];
  }

  static std::shared_ptr<Update> prepare(Worker& worker, const SyncOptions& options) {
    const Model before = worker.model;
    const auto require_untouched = [&] { require(worker.model == before, "prepare wrote"); };
    try {
      std::shared_ptr<Update> update = worker.subscriber->prepare(options);
      require_untouched();
      if (update) worker.is_overwritten = false;
      return update;
    } catch (const Error&) {
      require_untouched();
      throw;
    }
  }

  void overwrite(Worker& worker) {
    auto& tensors = worker.model.tensors();
    Buffer& bytes =
        std::next(tensors.begin(), static_cast<int>(random_() % tensors.size()))->second.bytes;
    for (std::uint64_t left = one_in(2) ? 1 : bytes.size(); left > 0; --left) {
      bytes[random_() % bytes.size()] ^= 0x20;
    }
    worker.is_overwritten = true;
    ++tally_["overwrites"];
  }

  void run_tool(bool collects) {
    Work work(1, Deadline(call(), runtime_));
    Courier courier(network_.connect(), publisher_options_.base, std::nullopt);
    if (collects) {
      tally_["objects collected"] += collect_exactly(courier, keep_, work).objects;
      return;
    }
    const std::uint64_t newest = courier.reader().require_head(work.deadline)->version;
    const std::uint64_t version = newest - random_() % std::min<std::uint64_t>(newest + 1, 4);
    const bool is_new =
        ensure_anchor(courier, courier.reader().manifest(version, work.deadline), work) != 0;
    tally_["anchors by hand"] += is_new ? 1 : 0;
  }

  // By the metadata, so that no digest is trusted. Only the base has none.
  std::size_t attempt_of(std::uint64_t version) {
    const std::optional<Buffer> frame =
        truth_->get(keys::numbered(keys::kManifests, version), {0, UINT64_MAX}, Deadline());
    require(frame.has_value(), "version {} does not exist", version);
    return Json::parse(parse_manifest(frame.value(), version, "it").metadata).value("attempt", 0U);
  }

  void check(Worker& worker) {
    if (!worker.subscriber || worker.is_busy) return;
    const std::optional<std::uint64_t> version = worker.subscriber->version();
    if (!version) return;
    require(*version >= worker.least_version, "a worker went back to version {}", *version);
    worker.least_version = *version;
    if (worker.is_overwritten) return;
    require(worker.model == attempts_.at(attempt_of(*version)),
            "a worker reports version {} and holds other bits", *version);
    ++tally_["claims checked"];
  }

  void require_convergence() {
    Trainer& trainer = *active_trainer_;
    try {
      train(trainer);
    } catch (const ConflictError&) {
      trainer.publisher.reset();
    } catch (const Killed&) {
      trainer.publisher.reset();  // It died unnoticed, while it tidied up after a failure.
    }
    train(trainer);
    const std::uint64_t newest = acknowledged_.rbegin()->first;
    for (Worker& worker : workers_) {
      if (!worker.subscriber) worker.subscriber = make_joiner(worker.model);
      worker.subscriber->sync();
      require(worker.subscriber->version() == newest && worker.model == trainer.model,
              "a worker did not reach version {}", newest);
    }
    for (std::uint64_t back = 0; back < keep_ && back <= newest; ++back) {
      Model model = simulated_base();
      model.train(random_, 1);
      make_joiner(model)->sync({newest - back});
      require(model == attempts_.at(attempt_of(newest - back)), "a kept version is wrong");
    }
    for (const auto& [version, attempt] : acknowledged_) {
      require(attempt_of(version) == attempt, "version {} was replaced", version);
    }
  }

  std::unique_ptr<Subscriber> make_joiner(Model& model) {
    return std::make_unique<Subscriber>(
        network_.connect(), model.open(),
        SubscriberOptions{
            .base = publisher_options_.upload_base ? std::nullopt : publisher_options_.base,
            .runtime = runtime_});
  }

  Random random_;
  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<Store> truth_ = make_memory_store("the simulated store");
  FlakyNetwork network_;
  std::uint64_t keep_;
  // Without one, it is the publisher that writes the anchors.
  bool has_busy_operator_ = one_in(2);
  PublisherOptions publisher_options_;
  std::array<Trainer, 2> trainers_;
  Trainer* active_trainer_ = trainers_.data();
  Trainer* other_trainer_ = &trainers_[1];
  std::array<Worker, 3> workers_;
  std::array<Process, 2> tools_;
  std::vector<Model> attempts_{simulated_base()};
  std::map<std::uint64_t, std::size_t> acknowledged_;
  Tally tally_;
};

}  // namespace

Model simulated_base() {
  static const Model base = [] {
    Random random(0);
    return Model()
        .add("a", DType::kBF16, {40, 64}, random)
        .add("b", DType::kBF16, {2000}, random)
        .add("frozen", DType::kBF16, {600}, random)
        .add("router", DType::kF32, {16}, random)
        .add("steps", DType::kI64, {}, random);
  }();
  return base;
}

Tally simulate(std::uint64_t seed, const fs::path& saved_base) {
  return SimulatedRun(seed, saved_base).run();
}

}  // namespace sparsesync::test
