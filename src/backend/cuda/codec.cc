#include "backend/cuda/codec.h"

#include <algorithm>

#include "backend/cuda/device_patch.h"
#include "base/raw.h"

namespace sparsesync::cuda {
namespace {

constexpr std::uint32_t kWordBytes = sizeof(std::uint64_t);

template <typename Item>
Array<Item> reserve_array(Queue& queue, std::uint64_t size) {
  return {queue.reserve(size * sizeof(Item)), static_cast<std::uint32_t>(size)};
}

std::uint32_t words_for(std::uint64_t bytes) {
  return static_cast<std::uint32_t>(divide_up<std::uint64_t>(bytes, kWordBytes));
}

View words_at(Address address, std::uint32_t count) {
  return {address, count, count, kWordBytes};
}

// Packs them on the device, so that one copy brings them all.
std::vector<Bytes> download_payloads(Queue& queue, std::span<const EncodeTask> tasks,
                                     std::span<const std::uint32_t> sizes) {
  std::uint64_t total = 0;
  for (const std::uint32_t size : sizes) total += words_for(size) * kWordBytes;
  const Address packed = queue.reserve(total);
  std::vector<CopyTask> copies;
  copies.reserve(tasks.size());
  Address next = packed;
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    const std::uint32_t words = words_for(sizes[i]);
    copies.push_back({words_at(tasks[i].payload.address, words), words_at(next, words)});
    next += words * kWordBytes;
  }
  queue.run<CopyTask>(Kernel::kCopy, copies);
  const Bytes all = queue.download<std::uint8_t>(packed, total);
  queue.wait();
  std::vector<Bytes> payloads;
  payloads.reserve(tasks.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    payloads.push_back(all.subspan(copies[i].to.address - packed, sizes[i]));
  }
  return payloads;
}

// With one copy for all the payloads.
std::vector<DecodeTask> upload_payloads(Queue& queue, std::span<const CodedCells> chunks) {
  std::uint64_t total = 0;
  for (const CodedCells& chunk : chunks) total += words_for(chunk.payload.size()) * kWordBytes;
  const std::span<std::uint8_t> staged = queue.stage(total);
  std::ranges::fill(staged, 0);
  const Address packed = queue.reserve(total);
  std::vector<DecodeTask> tasks;
  tasks.reserve(chunks.size());
  std::uint64_t offset = 0;
  for (const CodedCells& chunk : chunks) {
    std::ranges::copy(chunk.payload, staged.data() + offset);
    const std::uint32_t words = words_for(chunk.payload.size());
    tasks.push_back({chunk.cells,
                     chunk.numbers,
                     chunk.format,
                     {packed + offset, words},
                     static_cast<std::uint32_t>(chunk.payload.size()),
                     queue.reserve(sizeof(ChunkState)),
                     reserve_array<std::uint32_t>(queue, chunk.most_changes())});
    offset += words * kWordBytes;
  }
  queue.copy_in(packed, staged);
  return tasks;
}

}  // namespace

std::vector<Bytes> encode_sparse(Queue& queue, std::span<const ListedChunk> chunks) {
  if (chunks.empty()) return {};
  std::vector<EncodeTask> tasks;
  tasks.reserve(chunks.size());
  for (const auto& [difference, format] : chunks) {
    const std::uint64_t count = difference->changed;
    tasks.push_back(
        {difference->list_task, format, queue.reserve(sizeof(ChunkState)),
         reserve_array<std::uint32_t>(queue, count), reserve_array<std::uint32_t>(queue, count),
         reserve_array<std::uint64_t>(queue, words_for(count * (2 * format.bytes + 4) + 128))});
  }
  const Address results = queue.reserve(tasks.size() * sizeof(std::uint32_t));
  const Address uploaded = queue.run<EncodeTask>(Kernel::kRank, tasks);
  queue.launch(Kernel::kCode, {uploaded, results, static_cast<std::uint32_t>(tasks.size())});
  const std::span<const std::uint32_t> sizes = queue.download<std::uint32_t>(results, tasks.size());
  queue.wait();
  return download_payloads(queue, tasks, sizes);
}

DecodedChanges decode_sparse(Queue& queue, std::span<const CodedCells> chunks) {
  DecodedChanges decoded{std::vector<DecodedChanges::Chunk>(chunks.size())};
  if (chunks.empty()) return decoded;
  const Queue::Mark mark = queue.mark();
  const Address located = queue.reserve(chunks.size() * sizeof(std::uint32_t));
  const Address uploaded =
      queue.run<DecodeTask>(Kernel::kLocate, upload_payloads(queue, chunks), located);
  const auto counts = queue.download<std::uint32_t>(located, chunks.size());
  queue.wait();

  ListLayout layout;
  std::vector<StepTask> steps;
  steps.reserve(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    if (counts[i] == kRejected) continue;
    steps.push_back({uploaded + i * sizeof(DecodeTask),
                     layout.add(counts[i], chunks[i].format.bytes, true, true)});
  }
  decoded.memory = queue.allocate(layout.bytes());
  for (StepTask& step : steps) ListLayout::place(step.changes, decoded.memory->address);
  const Address stepped = queue.reserve(steps.size() * sizeof(Stepped));
  queue.run<StepTask>(Kernel::kStep, steps, stepped);
  const std::span<const Stepped> results = queue.download<Stepped>(stepped, steps.size());
  queue.wait();
  for (std::size_t i = 0, next = 0; i < chunks.size(); ++i) {
    if (counts[i] == kRejected) continue;
    decoded.chunks[i] = {results[next].is_rejected == 0, {results[next].gain}, steps[next].changes};
    ++next;
  }
  queue.rewind(mark);
  return decoded;
}

}  // namespace sparsesync::cuda
