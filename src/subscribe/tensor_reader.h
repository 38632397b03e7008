#pragma once

#include <memory>
#include <span>

#include "delta/position.h"
#include "sparsesync/subscriber.h"
#include "stream/client.h"

namespace sparsesync {

// Whole, verified tensors of one version, for an engine's loader. One thread at a time may call.
class TensorReader {
 public:
  virtual ~TensorReader() = default;

  [[nodiscard]] virtual const Schema& schema() const = 0;
  // Whether each read is a download.
  [[nodiscard]] virtual bool is_remote() const = 0;
  // `out` has room for the tensor's cells, in row-major order.
  virtual void read(std::size_t tensor, std::uint8_t* out) = 0;
};

std::shared_ptr<TensorReader> read_from_copy(std::shared_ptr<const LocalCopy> copy);
// It holds only the few tensors that come next.
std::shared_ptr<TensorReader> read_from_stream(std::shared_ptr<StreamClient> client,
                                               const Position& version,
                                               const SubscriberOptions& options,
                                               CallOptions each_read);

}  // namespace sparsesync
