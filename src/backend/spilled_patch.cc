#include "backend/spilled_patch.h"

#include <atomic>

#include "base/memory.h"
#include "base/thread_scratch.h"
#include "codec/changes.h"
#include "tensor/dtype.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

// With more than one change in so many cells, most cache lines have one, and copying the whole box
// is faster.
constexpr std::size_t kCellsPerChange = 24;
constexpr std::size_t kRecordsPerWrite = 16;

bool can_overwrite(const Target& target, std::size_t shard) {
  const auto* direct = dynamic_cast<const Overwritable*>(&target);
  return direct != nullptr && direct->can_overwrite(shard);
}

}  // namespace

void SpilledPatch::add(const BlockPatch& patch) {
  const std::size_t count = patch.positions.size();
  const bool is_dense = count == 0 || count * kCellsPerChange > volume(patch.box.extent);
  Record record{patch.shard, patch.box};
  Buffer bytes;
  if (is_dense && can_overwrite(*live_, patch.shard)) {
    Buffer scratch;
    record.has_old_bits = false;
    put_bytes(bytes,
              count == 0 ? Bytes(patch.new_bits) : live_->read(patch.shard, patch.box, scratch));
    scatter_cells(patch.positions, patch.new_bits.data(),
                  cell_bytes(live_->shards()[patch.shard].dtype), bytes.data());
  } else {
    record.positions = count;
    bytes.reserve(count * sizeof(std::uint32_t) + 2 * patch.new_bits.size());
    put_bytes(bytes, {reinterpret_cast<const std::uint8_t*>(patch.positions.data()),
                      count * sizeof(std::uint32_t)});
    put_bytes(bytes, patch.old_bits);
    put_bytes(bytes, patch.new_bits);
  }
  record.bytes = spool_.keep(std::move(bytes));
  records_.push_back(std::move(record));
}

void SpilledPatch::drop(const std::vector<bool>& is_dropped) {
  std::erase_if(records_, [&](const Record& record) { return is_dropped[record.shard]; });
}

void SpilledPatch::load_pages() const {
  for (const Record& record : records_) touch_pages(record.bytes.bytes);
}

// A shard may have moved since, to where it cannot be overwritten.
BlockPatch SpilledPatch::patch_of(const Record& record, const Target& target, BlockPatch reused) {
  const Bytes bits = record.bytes.bytes.subspan(record.positions * sizeof(std::uint32_t));
  Buffer scratch;
  const Bytes old_bits = record.has_old_bits ? bits.first(bits.size() / 2)
                                             : target.read(record.shard, record.box, scratch);
  const Bytes new_bits = bits.last(old_bits.size());
  reused.shard = record.shard;
  reused.box = record.box;
  reused.positions.resize(record.positions);
  std::copy(record.bytes.bytes.data(), bits.data(),
            reinterpret_cast<std::uint8_t*>(reused.positions.data()));
  reused.old_bits.assign(old_bits.begin(), old_bits.end());
  reused.new_bits.assign(new_bits.begin(), new_bits.end());
  return reused;
}

std::uint64_t SpilledPatch::write(Target& target, ThreadPool& pool) const {
  std::atomic<std::uint64_t> foreign = 0;
  pool.run(divide_up(records_.size(), kRecordsPerWrite), [&](std::size_t batch) {
    thread_local auto& patches = make_thread_scratch<std::array<BlockPatch, kRecordsPerWrite>>();
    std::size_t count = 0;
    const auto rest = std::span(records_).subspan(batch * kRecordsPerWrite);
    for (const Record& record : rest.first(std::min(rest.size(), kRecordsPerWrite))) {
      if (!record.has_old_bits && can_overwrite(target, record.shard)) {
        dynamic_cast<Overwritable&>(target).overwrite(record.shard, record.box, record.bytes.bytes);
      } else {
        patches[count] = patch_of(record, target, std::move(patches[count]));
        ++count;
      }
    }
    if (count != 0) foreign += target.write(std::span(patches).first(count), Direction::kForward);
  });
  return foreign;
}

}  // namespace sparsesync
