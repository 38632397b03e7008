#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/queue.h"
#include "kernels/sum.h"

namespace sparsesync::cuda {

using kernels::Sum;

// What was found of one chunk.
struct Difference {
  Sum before_sum;
  Sum after_sum;
  std::uint32_t changed = 0;
  ChangeList changes;  // These two are set if any cell changed.
  Address list_task = 0;
};

// Neighbouring chunks, whose changes take a bounded amount of memory.
struct Slice {
  std::size_t first = 0;
  std::vector<Difference> chunks;
  std::shared_ptr<const Memory> memory;  // Of the changes.
};

// Sums chunks, and lists how they differ from others.
class Comparison {
 public:
  explicit Comparison(Queue& queue) : queue_(queue) {}

  // With no cells in `before`, it only sums.
  void add(const View& before, const View& after, const View& numbers);
  [[nodiscard]] const ScanTask& task(std::size_t chunk) const { return tasks_[chunk]; }

  // Does not wait.
  void start();

  struct Options {
    bool lists_new_cells = true;
    bool downloads_whole_chunks = false;  // The visitor does, for those that are only summed.
  };
  // Visits the slices in order, and is then empty. What a visit takes of the queue is taken back.
  void finish(const Options& options, const std::function<void(const Slice&)>& visit);

 private:
  [[nodiscard]] std::uint64_t cost_bytes(std::size_t chunk, const Options& options) const;
  Slice list(std::size_t first, std::size_t end, const Options& options);

  Queue& queue_;
  std::vector<ScanTask> tasks_;
  Address uploaded_ = 0;
  std::span<const Scanned> results_;
};

}  // namespace sparsesync::cuda
