#include "backend/cuda/codec.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/waves.h"
#include "codec/chunk.h"

namespace sparsesync::cuda {
namespace {

class EncodeWave : public Wave {
 public:
  struct Setup {
    std::size_t part;
    Operand weights;
    Strided numbers;
    std::optional<Operand> old;  // If one shard has all the part's old cells.
  };

  EncodeWave(Device& device, const EncodeJob& job, Backend::Parts parts, CallContext& context,
             std::vector<EncodedPart>& results)
      : Wave(device), job_(job), parts_(parts), context_(context), results_(results) {}

  Setup set_up(std::size_t index) {
    const Part& part = parts_[index];
    const DType dtype = job_.schema[part.tensor].dtype;
    Setup setup{index, Operand(queue.device(), job_.weights, part.shard, dtype),
                Strided::numbering(job_.schema.cells(part.tensor))};
    if (!job_.is_relative(part)) return setup;
    if (const std::optional<std::size_t> shard = job_.old->shard_with(part.tensor, part.box)) {
      setup.old.emplace(queue.device(), job_.old->source(), *shard, dtype);
    }
    return setup;
  }

  void add(const Setup& setup, const TileRegion& place) {
    const Part& part = parts_[setup.part];
    const View after = inputs.view(setup.weights, part.tensor, place);
    Item item{setup.part, place.tile, place.chunk, setup.weights.dtype};
    View before;
    if (setup.old) {
      before = inputs.view(*setup.old, part.tensor, place);
      item.old_shard = setup.old->shard;
      item.is_old_here = setup.old->residence.has_value();
    } else if (job_.is_relative(part)) {
      before = inputs.from_host(place.chunk, after.cell_bytes(),
                                [this, &part, region = place.chunk](Buffer& scratch) {
                                  return job_.old->read(part.tensor, region.box(), scratch);
                                });
    }
    comparison.add(before, after, setup.numbers.view(place.chunk));
    items_.push_back(item);
  }

  void start() {
    inputs.flush(context_.pool);
    comparison.start();
  }

  void finish() {
    comparison.finish({.downloads_whole_chunks = true}, [&](const Slice& slice) {
      std::vector<Bytes> payloads = code_on_device(slice);
      const std::vector<Buffer> kept = code_on_host(slice, payloads);
      if (job_.undo_log != nullptr && slice.memory) advance_snapshot(slice);
      collect(slice, payloads);
    });
    items_.clear();
  }

 private:
  struct Item {
    std::size_t part;
    std::uint64_t tile;
    Region region;
    DType dtype;
    std::optional<std::size_t> old_shard;
    bool is_old_here = false;
  };

  // A payload for each chunk, which is empty where the host must decide.
  std::vector<Bytes> code_on_device(const Slice& slice) {
    std::vector<ListedChunk> listed;
    for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
      const Item& item = items_[slice.first + i];
      const CellFormat format = scan_format(item.dtype, job_.profile);
      if (slice.chunks[i].changes.positions != 0 && format.bytes <= kWidestCodedCell &&
          job_.is_coded(parts_[item.part])) {
        listed.push_back({&slice.chunks[i], format});
      }
    }
    const std::vector<Bytes> coded = encode_sparse(queue, listed);
    std::vector<Bytes> payloads(slice.chunks.size());
    for (std::size_t next = 0; next < coded.size(); ++next) {
      const auto i = static_cast<std::size_t>(listed[next].difference - slice.chunks.data());
      if (is_small_payload(coded[next].size(), bytes_in(comparison.task(slice.first + i).after))) {
        payloads[i] = coded[next];
      }
    }
    return payloads;
  }

  // Fills in the payloads that are still needed, and returns their memory.
  std::vector<Buffer> code_on_host(const Slice& slice, std::vector<Bytes>& payloads) {
    std::vector<std::size_t> chunks;
    std::vector<View> views;
    for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
      const ScanTask& task = comparison.task(slice.first + i);
      const bool is_unchanged = task.before.cells != 0 && slice.chunks[i].changed == 0;
      if (is_unchanged || !payloads[i].empty() ||
          !job_.is_coded(parts_[items_[slice.first + i].part])) {
        continue;
      }
      chunks.push_back(i);
      views.insert(views.end(), {task.before, task.after});
    }
    const std::vector<Bytes> cells = download_cells(queue, views);
    std::vector<Buffer> coded(chunks.size());
    context_.pool.run(chunks.size(), [&](std::size_t next) {
      const DType dtype = items_[slice.first + chunks[next]].dtype;
      const Bytes before = cells[2 * next];
      const Bytes after = cells[2 * next + 1];
      coded[next] = before.empty() ? encode_whole_chunk(dtype, after)
                                   : encode_cells(dtype, job_.profile, before, after);
      payloads[chunks[next]] = coded[next];
    });
    return coded;
  }

  void advance_snapshot(const Slice& slice) {
    Patch here;
    std::vector<DevicePatch> elsewhere;
    for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
      if (slice.chunks[i].changed == 0) continue;
      const Item& item = items_[slice.first + i];
      DevicePatch patch{item.old_shard.value(), item.region, cell_bytes(item.dtype),
                        slice.chunks[i].changes, slice.memory};
      item.is_old_here ? here.add(std::move(patch)) : elsewhere.push_back(std::move(patch));
    }
    if (here.bytes() != 0) job_.undo_log->write(std::move(here));
    if (elsewhere.empty()) return;
    const Bytes copy = queue.download<std::uint8_t>(slice.memory->address, slice.memory->bytes);
    queue.wait();
    context_.pool.run(elsewhere.size(), [&](std::size_t i) {
      job_.undo_log->write(to_block_patch(elsewhere[i], copy.data(), slice.memory->address));
    });
  }

  void collect(const Slice& slice, std::span<const Bytes> payloads) {
    for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
      const Item& item = items_[slice.first + i];
      const Part& part = parts_[item.part];
      const Difference& found = slice.chunks[i];
      EncodedPart& result = results_[item.part];
      result.new_sum += found.after_sum;
      if (part.is_replica) continue;
      const bool is_relative = job_.is_relative(part);
      const std::uint64_t changed = is_relative ? found.changed : item.region.cells();
      if (is_relative) result.old_sum += found.before_sum;
      result.changed += changed;
      if (!payloads[i].empty()) job_.buckets.add(part, item.tile, payloads[i], changed);
    }
  }

  const EncodeJob& job_;
  Backend::Parts parts_;
  CallContext& context_;
  std::vector<EncodedPart>& results_;
  std::vector<Item> items_;
};

}  // namespace

std::vector<EncodedPart> CudaBackend::encode(const EncodeJob& job, Parts parts,
                                             CallContext& context) {
  for (const Part& part : parts) {
    if (job.undo_log == nullptr || part.is_replica || volume(part.box.extent) == 0) continue;
    const std::optional<std::size_t> slot = job.old->shard_with(part.tensor, part.box);
    if (slot) job.undo_log->snapshot().bring_near(*slot, device_);
  }
  std::vector<EncodedPart> results(parts.size());
  run_waves<EncodeWave>(job.schema, parts, "encoding the weights", context, device_, job, parts,
                        context, results);
  return results;
}

}  // namespace sparsesync::cuda
