#pragma once

#include "simulation/world.h"

namespace sparsesync::test {

// A rollout worker, of one rank or of several that split its weights.
class SimulatedWorker {
 public:
  // A slice is one rank of two that has no group.
  SimulatedWorker(World& world, int ranks, bool is_slice = false)
      : world_(world), ranks_(ranks), is_slice_(is_slice) {}

  // Prepares, commits or undoes an update, after starting a subscriber if there is none.
  void step();
  // Ends the subscriber, as the end of its process would.
  void stop();
  // Writes to the weights behind the subscriber's back. It may come in the middle of a step.
  void overwrite();
  [[nodiscard]] bool is_waiting() const { return is_waiting_; }

  // Between steps: every rank that reports a version must hold its bits.
  void check();
  void require_sync_to(std::uint64_t version, const SyncOptions& options = {});

 private:
  using Updates = std::vector<std::shared_ptr<Update>>;  // For each rank, or empty.

  void start();
  void take_update(const SyncOptions& options);
  Updates prepare(const SyncOptions& options);
  void commit(const Updates& updates);
  [[nodiscard]] bool must_see_overwrite(Seconds start, std::uint64_t version) const;
  std::shared_ptr<Target> share_of(Model& model, int rank) const;
  Buffer bits_of(Model& model, int rank) const;

  World& world_;
  const int ranks_;
  const bool is_slice_;
  const std::size_t split_axis_ = world_.random() % 2;
  std::optional<TemporaryFolder> cache_;
  Model model_ = simulated_base();
  Model before_prepare_ = model_;
  std::vector<std::unique_ptr<Subscriber>> subscribers_;
  Updates update_;
  Updates earlier_update_;
  bool is_waiting_ = false;
  std::optional<Seconds> overwritten_at_;  // If that was after the weights were last verified.
  std::uint64_t least_version_ = 0;
  int steps_away_ = 0;
};

}  // namespace sparsesync::test
