#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/waves.h"

namespace sparsesync::cuda {
namespace {

class ReadWave : public Wave {
 public:
  struct Setup {
    std::size_t part;
    Operand source;
    Strided numbers;
    std::optional<Operand> slot;
  };

  ReadWave(Device& device, const ReadJob& job, Backend::Parts parts, CallContext& context,
           std::vector<Sum>& sums)
      : Wave(device), job_(job), parts_(parts), context_(context), sums_(sums) {}

  Setup set_up(std::size_t index) {
    const Part& part = parts_[index];
    const DType dtype = job_.schema[part.tensor].dtype;
    Setup setup{index, Operand(queue.device(), job_.source, part.shard, dtype),
                Strided::numbering(job_.schema.cells(part.tensor))};
    if (is_copied(part) && job_.sink->slots() != nullptr) {
      setup.slot.emplace(queue.device(), *job_.sink->slots(), part.partner, dtype);
    }
    return setup;
  }

  void add(const Setup& setup, const TileRegion& place) {
    const Part& part = parts_[setup.part];
    const View cells = inputs.view(setup.source, part.tensor, place);
    if (job_.wants_sums) {
      comparison.add({}, cells, setup.numbers.view(place.chunk));
      summed_parts_.push_back(setup.part);
    }
    if (!is_copied(part)) return;
    if (setup.slot && setup.slot->cells) {
      copies_.push_back({cells, setup.slot->cells->view(place.chunk)});
      return;
    }
    downloads_.push_back(cells);
    destinations_.emplace_back(part.partner, place.chunk);
    later_bytes += 2 * bytes_in(cells);
  }

  void start() {
    inputs.flush(context_.pool);
    queue.run<CopyTask>(Kernel::kCopy, std::exchange(copies_, {}));
    comparison.start();
  }

  void finish() {
    comparison.finish({}, [&](const Slice& slice) {
      for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
        sums_[summed_parts_[slice.first + i]] += slice.chunks[i].after_sum;
      }
    });
    const std::vector<Bytes> cells = download_cells(queue, downloads_);
    context_.pool.run(cells.size(), [&](std::size_t i) {
      job_.sink->overwrite(destinations_[i].first, destinations_[i].second.box(), cells[i]);
    });
    summed_parts_.clear();
    downloads_.clear();
    destinations_.clear();
  }

 private:
  [[nodiscard]] bool is_copied(const Part& part) const {
    return job_.sink != nullptr && !part.is_replica;
  }

  const ReadJob& job_;
  Backend::Parts parts_;
  CallContext& context_;
  std::vector<Sum>& sums_;
  std::vector<std::size_t> summed_parts_;
  std::vector<CopyTask> copies_;
  std::vector<View> downloads_;
  std::vector<std::pair<std::size_t, Region>> destinations_;  // A slot, and where in it.
};

}  // namespace

std::vector<Sum> CudaBackend::read(const ReadJob& job, Parts parts, CallContext& context) {
  std::vector<Sum> sums(parts.size());
  run_waves<ReadWave>(job.schema, parts, job.doing, context, device_, job, parts, context, sums);
  return sums;
}

}  // namespace sparsesync::cuda
