#pragma once

#include <functional>
#include <memory>

#include "format/payloads.h"
#include "sparsesync/delta.h"

// A delta as one sequence of bytes: its schema, its buckets and its table.
namespace sparsesync {

struct DeltaSummary {
  std::uint64_t changed = 0;
  std::uint64_t elements = 0;
  std::uint64_t bytes = 0;
  std::uint64_t dense_bytes = 0;
  Hash128 from{};
  Hash128 to{};
};

DeltaSummary write_delta(Source& old_weights, Source& new_weights, const DiffOptions& options,
                         const std::function<void(Bytes)>& append);

// Verifies every checksum. `what` names the delta in errors.
std::shared_ptr<const Payloads> read_delta(const SharedBytes& delta, std::string_view what);

// Throws MismatchError, with the likely cause, unless the delta leads from weights of this digest.
void require_base(const Table& table, const Hash128& digest, std::string_view weights,
                  std::string_view delta);

}  // namespace sparsesync
