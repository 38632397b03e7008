#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/geometry.h"
#include "backend/cuda/queue.h"
#include "base/thread_pool.h"

namespace sparsesync::cuda {

// A shard of a source, in some dtype, as a device can get at it.
struct Operand {
  Operand(const Device& device, const Source& from, std::size_t number, DType as);

  const Source& source;
  std::size_t shard;
  DType dtype;
  std::optional<Residence> residence;  // These two are set if it is on the device.
  std::optional<Strided> cells;
};

// Gives views of chunks wherever they are. Those that cannot be read in place are put together in
// the workspace, and hold their cells only for work that is queued after flush().
class Inputs {
 public:
  // Any thread calls it, with scratch memory. An empty result leaves garbage.
  using HostRead = std::function<Bytes(Buffer& scratch)>;

  explicit Inputs(Queue& queue) : queue_(queue) {}

  // Of the cells as they are when the view is read.
  View view(const Operand& operand, std::size_t tensor, const TileRegion& place);
  // Of the cells as they are at flush(), with a log's changes taken back if one is given.
  View copy(const Operand& operand, const ChangeLog* rewound, std::size_t tensor,
            const TileRegion& place);
  View from_host(const Region& region, std::size_t cell_bytes, HostRead read);
  // At flush(), after the copies from the host and before any changes are taken back.
  void add_copy(const View& from, const View& to) { copies_.push_back({from, to}); }

  [[nodiscard]] std::uint64_t host_bytes() const { return host_bytes_; }
  void flush(ThreadPool& pool);

 private:
  struct Upload {
    View to;
    HostRead read;
  };

  void take_back(const View& cells, const ChangeLog& log, std::size_t tensor,
                 const TileRegion& place);
  void flush_uploads(ThreadPool& pool);

  Queue& queue_;
  std::vector<Upload> uploads_;
  std::uint64_t host_bytes_ = 0;
  std::vector<QuantizeTask> quantizations_;
  std::vector<CopyTask> copies_;
  std::vector<std::vector<WriteTask>> restorations_;  // A chunk has at most one in each round.
};

}  // namespace sparsesync::cuda
