#include "backend/cuda/comparison.h"

#include "backend/cuda/device_patch.h"
#include "backend/cuda/transfers.h"
#include "codec/changes.h"
#include "kernels/sheets.h"

namespace sparsesync::cuda {

void Comparison::add(const View& before, const View& after, const View& numbers) {
  const std::uint32_t sheets = divide_up(before.cells, kernels::kSheetCells);
  tasks_.push_back({before, after, numbers,
                    sheets != 0 ? queue_.reserve(sheets * kernels::kSheetCells / 8) : 0});
}

void Comparison::start() {
  if (tasks_.empty()) return;
  const Address results = queue_.reserve(tasks_.size() * sizeof(Scanned));
  uploaded_ = queue_.run<ScanTask>(Kernel::kScan, tasks_, results);
  results_ = queue_.download<Scanned>(results, tasks_.size());
}

// Of a chunk's list, and of what an encoder makes of it.
std::uint64_t Comparison::cost_bytes(std::size_t chunk, const Options& options) const {
  const ScanTask& task = tasks_[chunk];
  if (task.before.cells == 0) return options.downloads_whole_chunks ? bytes_in(task.after) : 0;
  return std::uint64_t{results_[chunk].changed} * (16 + 4 * task.after.cell_bytes());
}

void Comparison::finish(const Options& options, const std::function<void(const Slice&)>& visit) {
  queue_.wait();
  const Queue::Mark mark = queue_.mark();
  for (std::size_t first = 0, end = 0; first < tasks_.size(); first = end) {
    for (std::uint64_t bytes = 0; end < tasks_.size() && bytes < kTransferBytes; ++end) {
      bytes += cost_bytes(end, options);
    }
    visit(list(first, end, options));
    queue_.rewind(mark);
  }
  tasks_.clear();
}

Slice Comparison::list(std::size_t first, std::size_t end, const Options& options) {
  Slice slice{first};
  slice.chunks.reserve(end - first);
  ListLayout layout;
  std::vector<ListTask> lists;
  for (std::size_t chunk = first; chunk < end; ++chunk) {
    const auto [lanes, changed] = results_[chunk];
    slice.chunks.push_back({{lanes}, {lanes}, changed});
    if (changed == 0) continue;
    const View& cells = tasks_[chunk].after;
    const bool is_sparse = !is_dense(changed, cells.cells, cells.cell_bytes());
    lists.push_back({uploaded_ + chunk * sizeof(ScanTask),
                     layout.add(is_sparse ? changed : cells.cells, cells.cell_bytes(), is_sparse,
                                options.lists_new_cells)});
  }
  if (lists.empty()) return slice;
  slice.memory = queue_.allocate(layout.bytes());
  for (ListTask& task : lists) ListLayout::place(task.changes, slice.memory->address);
  const Address results = queue_.reserve(lists.size() * sizeof(Sum));
  const Address uploaded = queue_.run<ListTask>(Kernel::kList, lists, results);
  const std::span<const Sum> gains = queue_.download<Sum>(results, lists.size());
  queue_.wait();
  std::size_t next = 0;
  for (Difference& found : slice.chunks) {
    if (found.changed == 0) continue;
    found.before_sum = found.after_sum - gains[next];
    found.changes = lists[next].changes;
    found.list_task = uploaded + next++ * sizeof(ListTask);
  }
  return slice;
}

}  // namespace sparsesync::cuda
