#pragma once

#include <memory>
#include <vector>

#include "sparsesync/bytes.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// The ranks that hold one set of weights between them. Each Publisher or Subscriber needs its own.
class Group {
 public:
  virtual ~Group() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // Every rank's message, in rank order. Throws TimeoutError if a rank does not arrive, and
  // StoreError if one is known to be gone. A call that times out still counts: each rank's nth
  // message goes with the others' nth.
  virtual std::vector<Buffer> all_gather(Buffer message, const Deadline& deadline) = 0;

  // Sends each rank its own message, or the same one to all if there is only one, and returns what
  // each sent to this rank. It fails and counts as all_gather() does. The library calls only this.
  // Unless it is overridden, it goes through all_gather(), so that every rank receives every
  // message.
  virtual std::vector<Buffer> all_to_all(std::vector<Buffer> messages, const Deadline& deadline);
};

std::shared_ptr<Group> single_process();

}  // namespace sparsesync
