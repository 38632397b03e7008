#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "base/bounds.h"
#include "base/call_context.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/tensor_map.h"
#include "tensor/tiles.h"

namespace sparsesync {

struct Chunk {
  std::size_t part = 0;
  std::size_t tensor = 0;
  std::uint64_t tile = 0;
  Box box;
};

struct WaveOptions {
  std::string_view doing;
  std::uint64_t most_wave_cells = UINT64_MAX;
};

// Calls compute(chunk) for every chunk of the parts, on any thread, and then collect(chunk, result)
// on the calling thread and in order. It goes in waves, so that few results exist at once.
template <typename Compute, typename Collect>
void map_chunks(const Schema& schema, std::span<const Part> parts, CallContext& context,
                const WaveOptions& waves, Compute compute, Collect collect) {
  constexpr std::size_t kWaveChunks = 4096;
  const std::uint64_t wave_bytes =
      std::max<std::uint64_t>(4, context.pool.size()) * 4 * limits::kMiB;
  const auto bytes_in = [&](std::size_t tensor, const Box& box) {
    return volume(box.extent) * cell_bytes(schema[tensor].dtype);
  };
  std::uint64_t total_bytes = 1;
  for (const Part& part : parts) total_bytes += bytes_in(part.tensor, part.box);

  std::vector<Chunk> wave;
  std::uint64_t queued_bytes = 0;
  std::uint64_t done_bytes = 0;
  std::uint64_t wave_cells = 0;
  const auto run_wave = [&] {
    context.report(waves.doing, static_cast<double>(done_bytes) / static_cast<double>(total_bytes));
    std::vector<std::invoke_result_t<Compute&, const Chunk&>> results(wave.size());
    context.pool.run(wave.size(), [&](std::size_t i) { results[i] = compute(wave[i]); });
    for (std::size_t i = 0; i < wave.size(); ++i) collect(wave[i], results[i]);
    wave.clear();
    wave_cells = 0;
    done_bytes = queued_bytes;
  };
  for (std::size_t part = 0; part < parts.size(); ++part) {
    const std::size_t tensor = parts[part].tensor;
    TileGrid(schema.cells(tensor))
        .for_each_chunk(parts[part].box, [&](std::uint64_t tile, Box box) {
          queued_bytes += bytes_in(tensor, box);
          wave_cells += volume(box.extent);
          wave.push_back({part, tensor, tile, std::move(box)});
          if (wave.size() == kWaveChunks || queued_bytes - done_bytes >= wave_bytes ||
              wave_cells + kTileCells > waves.most_wave_cells) {
            run_wave();
          }
        });
  }
  if (!wave.empty()) run_wave();
}

}  // namespace sparsesync
