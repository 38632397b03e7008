#include "simulation/simulation.h"

#include <array>

#include "maintain/stream_admin.h"
#include "simulation/trainer.h"
#include "simulation/worker.h"

namespace sparsesync::test {
namespace {

constexpr int kSteps = 140;

class SimulatedRun {
 public:
  SimulatedRun(std::uint64_t seed, const fs::path& saved_base) : world_(seed, saved_base) {}

  Tally run() {
    for (int i = 0; i < kSteps && !failure_; ++i) step();
    for (Process& process : processes_) process.thread = {};
    if (failure_) std::rethrow_exception(failure_);
    world_.network.heal();
    require_convergence();
    world_.tally.insert(world_.network.events().begin(), world_.network.events().end());
    return world_.tally;
  }

 private:
  // Each action has a thread, so that the processes act in the middle of one another's calls.
  struct Process {
    bool is_busy = false;
    std::jthread thread;
  };
  static constexpr std::size_t kFirstWorker = 2;
  static constexpr std::size_t kFirstTool = 5;

  void step() {
    if (world_.has_restores && world_.one_in(25)) back_up_or_restore();
    const std::uint64_t choice = world_.random() % 20;
    if (choice < 8) {
      // The second trainer takes over now and then, as a restart elsewhere would.
      if (world_.one_in(12)) active_trainer_ ^= 1;
      const std::size_t number = active_trainer_ ^ (world_.one_in(8) ? 1 : 0);
      SimulatedTrainer& trainer = trainers_.at(number);
      act(
          processes_.at(number), [&] { trainer.step(); }, [&] { trainer.stop(); });
    } else if (choice < 18) {
      const std::size_t number = world_.random() % workers_.size();
      SimulatedWorker& worker = workers_.at(number);
      if (worker.is_waiting() && world_.one_in(4)) worker.overwrite();
      act(
          processes_.at(kFirstWorker + number), [&] { worker.step(); }, [&] { worker.stop(); });
    } else if (world_.has_spans && world_.one_in(2)) {
      act(
          processes_.at(kFirstTool + choice % 2),
          [this, choice] { compact(compactors_.at(choice % 2)); },
          [this, choice] { compactors_.at(choice % 2).reset(); });
    } else if (world_.has_busy_operator || world_.one_in(10)) {
      act(
          processes_.at(kFirstTool + choice % 2), [this] { run_tool(); }, [] {});
    }
    try {
      for (std::size_t i = 0; i < workers_.size(); ++i) {
        if (!processes_.at(kFirstWorker + i).is_busy) workers_.at(i).check();
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  // Starts an action, and gives it a moment or enough time to end.
  void act(Process& process, std::function<void()> action, std::function<void()> stop) {
    if (!std::exchange(process.is_busy, true)) {
      process.thread = std::jthread([&, action = std::move(action), stop = std::move(stop)] {
        if (!survives(action)) stop();
        process.is_busy = false;
        world_.scheduler->signal(&process);
      });
    }
    const Seconds longest =
        world_.one_in(overlap_) ? Seconds(0.001) * (world_.random() % 20) : Seconds(0.7);
    world_.scheduler->wait(&process, world_.scheduler->now() + longest);
  }

  bool survives(const std::function<void()>& action) {
    try {
      action();
    } catch (const Killed&) {
      return false;
    } catch (const ConflictError&) {
      ++world_.tally["conflicts"];
      return world_.one_in(2);
    } catch (const UnsupportedError&) {
      failure_ = std::current_exception();
    } catch (const Error&) {
      ++world_.tally["errors"];
    } catch (...) {
      failure_ = std::current_exception();
    }
    return true;
  }

  // Workers go on meanwhile, but nothing that writes does.
  void back_up_or_restore() {
    if (world_.backup.empty() || world_.one_in(4)) return world_.back_up();
    for (const std::size_t writer : {std::size_t{0}, std::size_t{1}, kFirstTool, kFirstTool + 1})
      processes_.at(writer).thread = {};
    for (SimulatedTrainer& trainer : trainers_) trainer.stop();
    world_.restore(world_.one_in(2));
  }

  void compact(std::optional<StreamAdmin>& stream) {
    if (!stream || world_.one_in(4)) {
      stream.emplace(world_.network.connect(), StreamOptions{.base = world_.publisher_options.base,
                                                             .runtime = world_.scheduler});
    }
    const Compaction done = stream->compact({world_.one_in(4), world_.one_in(2)}, world_.call());
    world_.tally["spans built"] += done.spans.added;
    world_.tally["spans removed"] += done.spans.removed;
    world_.tally["anchors by compactors"] += done.anchor_bytes != 0 ? 1 : 0;
  }

  void run_tool() {
    const CallOptions call = world_.call();
    StreamAdmin stream(world_.network.connect(),
                       {.base = world_.publisher_options.base, .runtime = world_.scheduler});
    if (world_.one_in(2)) {
      world_.tally["objects collected"] += stream.gc(world_.keep, call).objects;
    } else if (const ManifestPtr newest = stream.newest(call)) {
      const std::uint64_t age = world_.random() % std::min<std::uint64_t>(newest->version + 1, 4);
      world_.tally["anchors by hand"] +=
          stream.anchor(newest->version - age, call).bytes != 0 ? 1 : 0;
    }
  }

  void require_convergence() {
    trainers_.at(active_trainer_ ^ 1).stop();
    SimulatedTrainer& trainer = trainers_.at(active_trainer_);
    while (!has_no_uploads(trainer)) continue;
    try {
      trainer.step(false);
    } catch (const ConflictError&) {
      trainer.stop();
    } catch (const Killed&) {
      trainer.stop();  // It died unnoticed, while it tidied up after a failure.
    }
    trainer.step(false);
    const std::uint64_t newest = world_.acknowledged.rbegin()->first;
    require(world_.weights_of(newest) == trainer.model(), "the last version is not the trainer's");
    for (SimulatedWorker& worker : workers_) {
      try {
        worker.require_sync_to(newest);
      } catch (const Killed&) {
        worker.stop();  // It died unnoticed, while it looked for the next version's buckets.
        worker.require_sync_to(newest);
      }
    }
    // What a partial copy has lost stays lost.
    for (std::uint64_t back = 0; back < (world_.has_gaps ? 1 : world_.keep) && back <= newest;
         ++back) {
      SimulatedWorker joiner(world_, 1);
      joiner.stop();
      joiner.require_sync_to(newest - back, {newest - back});
    }
    for (const auto& [version, attempt] : world_.acknowledged) {
      require(world_.attempt_of(version) == attempt, "version {} was replaced", version);
    }
  }

  // Those that began before the network was healed may still fail.
  static bool has_no_uploads(SimulatedTrainer& trainer) {
    try {
      trainer.await_uploads();
      return true;
    } catch (const Error&) {
      return false;
    } catch (const Killed&) {
      return false;
    }
  }

  World world_;
  std::uint64_t overlap_ = 2 + world_.random() % 10;
  std::array<SimulatedTrainer, 2> trainers_{SimulatedTrainer(world_), SimulatedTrainer(world_)};
  std::size_t active_trainer_ = 0;
  std::array<SimulatedWorker, 3> workers_{SimulatedWorker(world_, world_.has_groups ? 2 : 1),
                                          SimulatedWorker(world_, 1),
                                          SimulatedWorker(world_, 1, world_.is_always_cut)};
  std::array<std::optional<StreamAdmin>, 2> compactors_;
  std::exception_ptr failure_;
  std::array<Process, 7> processes_;
};

}  // namespace

Tally simulate(std::uint64_t seed, const fs::path& saved_base) {
  return SimulatedRun(seed, saved_base).run();
}

}  // namespace sparsesync::test
