#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/waves.h"

namespace sparsesync::cuda {
namespace {

// Compares chunks with what they were at the last publish, and keeps the difference in the log.
class LogWave : public Wave {
 public:
  LogWave(Device& device, ChangeLog& log, CallContext& context)
      : Wave(device), log_(log), context_(context) {}

  void start() {
    inputs.flush(context_.pool);
    queue.run<CopyTask>(Kernel::kCopy, std::exchange(writes, {}));
    comparison.start();
  }

  void finish() {
    comparison.finish({.lists_new_cells = false}, [&](const Slice& slice) {
      for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
        const Chunk& chunk = noted_[slice.first + i];
        std::optional<ChunkPatch> entry;
        if (slice.chunks[i].changed != 0) {
          entry =
              DevicePatch{0, Region(chunk.box), comparison.task(slice.first + i).after.cell_bytes(),
                          slice.chunks[i].changes, slice.memory};
        }
        log_.keep(chunk, std::move(entry));
      }
    });
    noted_.clear();
  }

 protected:
  // Both operands are in the dtype that the log has for its tensor.
  struct Pair {
    std::size_t tensor;
    Operand before;
    Operand after;
    Strided numbers;
  };

  Pair make_pair(std::size_t tensor, const Source& before, std::size_t before_shard,
                 const Source& after, std::size_t after_shard) {
    const Schema& schema = log_.scope()->schema;
    return {tensor, Operand(queue.device(), before, before_shard, schema[tensor].dtype),
            Operand(queue.device(), after, after_shard, schema[tensor].dtype),
            Strided::numbering(schema.cells(tensor))};
  }

  void compare(const Pair& pair, const TileRegion& place, bool is_before_overwritten) {
    const bool needs_copy = is_before_overwritten || !log_.entries(pair.tensor, place.tile).empty();
    comparison.add(needs_copy ? inputs.copy(pair.before, &log_, pair.tensor, place)
                              : inputs.view(pair.before, pair.tensor, place),
                   inputs.view(pair.after, pair.tensor, place), pair.numbers.view(place.chunk));
    noted_.push_back({.tensor = pair.tensor, .tile = place.tile, .box = place.chunk.box()});
  }

  std::vector<CopyTask> writes;  // They come between the inputs and the comparison.

 private:
  ChangeLog& log_;
  CallContext& context_;
  std::vector<Chunk> noted_;
};

class NoteWave : public LogWave {
 public:
  NoteWave(Device& device, const NoteJob& job, Backend::Parts parts, CallContext& context)
      : LogWave(device, job.log, context), job_(job), parts_(parts) {}

  Pair set_up(std::size_t index) {
    const Part& part = parts_[index];
    return make_pair(part.tensor, job_.before, part.partner, job_.after, part.shard);
  }

  void add(const Pair& pair, const TileRegion& place) { compare(pair, place, false); }

 private:
  const NoteJob& job_;
  Backend::Parts parts_;
};

class CastWave : public LogWave {
 public:
  struct Setup {
    std::size_t tensor;
    Operand master;
    Operand working;
    std::vector<Pair> noted;
  };

  CastWave(Device& device, const CastJob& job, Backend::Parts parts, CallContext& context)
      : LogWave(device, job.log, context), job_(job), parts_(parts) {}

  Setup set_up(std::size_t index) {
    const Part& part = parts_[index];
    const DType dtype = job_.schema[part.tensor].dtype;
    Setup setup{part.tensor, Operand(queue.device(), job_.master, part.partner, dtype),
                Operand(queue.device(), job_.working, part.shard, dtype)};
    for (auto [at, end] = job_.noted_as.equal_range(job_.memory_of(part.shard)); at != end; ++at) {
      setup.noted.push_back(
          make_pair(at->second, job_.working, part.shard, job_.working, part.shard));
    }
    return setup;
  }

  void add(const Setup& setup, const TileRegion& place) {
    queue.follow_all_streams();
    for (const Pair& pair : setup.noted) compare(pair, place, true);
    writes.push_back(
        {inputs.view(setup.master, setup.tensor, place), setup.working.cells->view(place.chunk)});
  }

 private:
  const CastJob& job_;
  Backend::Parts parts_;
};

}  // namespace

void CudaBackend::note(const NoteJob& job, Parts parts, CallContext& context) {
  run_waves<NoteWave>(job.log.scope()->schema, parts, "comparing the weights", context, device_,
                      job, parts, context);
}

void CudaBackend::cast(const CastJob& job, Parts parts, CallContext& context) {
  run_waves<CastWave>(job.schema, parts, "casting the weights", context, device_, job, parts,
                      context);
}

}  // namespace sparsesync::cuda
