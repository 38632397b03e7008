#pragma once

#include <memory>
#include <vector>

#include "sparsesync/bytes.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The ranks that hold one set of weights between them.
class Group {
 public:
  virtual ~Group() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // Every rank's message, in rank order. Throws TimeoutError if a rank does not arrive.
  virtual std::vector<Buffer> all_gather(Buffer message, const Deadline& deadline) = 0;
};

std::shared_ptr<Group> single_process();

}  // namespace sparsesync
