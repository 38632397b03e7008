#pragma once

#include <cstdint>
#include <string>

#include "sparsesync/bytes.h"
#include "sparsesync/group.h"
#include "sparsesync/runtime.h"
#include "sparsesync/weights.h"

namespace sparsesync {

enum class Profile : std::uint8_t {
  kSmallest = 0,   // Decoding a chunk needs all of its old values.
  kSliceable = 1,  // Decoding a cell needs only that cell's old value.
};

struct DigestOptions {
  int threads = default_threads();
  CallOptions call;
  std::shared_ptr<Group> group;  // The ranks that hold the weights between them, and all call.
  std::optional<DType> dtype;    // As for a Publisher.
};

struct DiffOptions {
  Profile profile = Profile::kSmallest;
  int threads = default_threads();
  CallOptions call;
};

struct ApplyOptions {
  int threads = default_threads();
  CallOptions call;
};

// 32 hex digits, the same for any sharding, file split or order.
std::string digest(Source& weights, const DigestOptions& options = {});

// Both sides must have the same names, dtypes and shapes. The result does not depend on the CPU or
// on the thread count.
Buffer diff(Source& old_weights, Source& new_weights, const DiffOptions& options = {});

// Verifies the base and the result before the first write, so a wrong base (MismatchError) or a
// damaged delta (CorruptError) changes nothing.
void apply(Target& weights, Bytes delta, const ApplyOptions& options = {});

}  // namespace sparsesync
