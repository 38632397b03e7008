#pragma once

#include <array>
#include <optional>

#include "backend/backend.h"
#include "backend/cuda/comparison.h"
#include "backend/cuda/inputs.h"
#include "backend/cuda/transfers.h"

namespace sparsesync::cuda {

// Chunks that go through the kernels together. There are enough to fill a GPU, and few enough that
// no kernel holds up an engine's for long.
class Wave {
 public:
  explicit Wave(Device& device) : queue(device) {}

  // Counts a chunk, and returns whether the wave is full.
  bool count_chunk() {
    return ++chunks_ == kMostChunks || inputs.host_bytes() >= kTransferBytes ||
           queue.workspace_bytes() + later_bytes >= kWorkspaceBytes;
  }
  [[nodiscard]] bool is_empty() const { return chunks_ == 0; }
  void clear() {
    queue.rewind({});
    chunks_ = 0;
    later_bytes = 0;
  }

 protected:
  Queue queue;
  Inputs inputs{queue};
  Comparison comparison{queue};
  std::uint64_t later_bytes = 0;  // Of memory that it will need and has not taken yet.

 private:
  static constexpr std::size_t kMostChunks = 2048;
  static constexpr std::uint64_t kWorkspaceBytes = 128 * limits::kMiB;

  std::size_t chunks_ = 0;
};

// Takes every chunk of the parts through waves of one kind. `Kind` is a Wave that has:
//   Setup set_up(part)      what the chunks of a part have in common;
//   add(setup, place)       takes a chunk;
//   start()                 queues the first kernels, and does not wait;
//   finish()                does the rest.
// A wave starts before the last one finishes, so the device has work while the host has too.
template <typename Kind, typename... Arguments>
void run_waves(const Schema& schema, Backend::Parts parts, std::string_view doing,
               CallContext& context, Arguments&... arguments) {
  Kind first(arguments...);
  Kind second(arguments...);
  Kind* filling = &first;
  Kind* running = &second;
  double total_cells = 1;
  double queued_cells = 0;
  for (const Part& part : parts) total_cells += static_cast<double>(volume(part.box.extent));
  const auto turn = [&] {
    context.report(doing, queued_cells / total_cells);
    if (!filling->is_empty()) filling->start();
    if (!running->is_empty()) running->finish();
    running->clear();
    std::swap(filling, running);
  };
  context.report(doing, 0);
  for (std::size_t part = 0; part < parts.size(); ++part) {
    if (volume(parts[part].box.extent) == 0) continue;
    auto setup = filling->set_up(part);
    for_each_chunk(schema.cells(parts[part].tensor), parts[part].box, [&](const TileRegion& place) {
      filling->add(setup, place);
      queued_cells += static_cast<double>(place.chunk.cells());
      if (filling->count_chunk()) turn();
    });
  }
  turn();
  if (!running->is_empty()) running->finish();
}

}  // namespace sparsesync::cuda
