#pragma once

#include <optional>
#include <vector>

#include "delta/division.h"
#include "tensor/chunks.h"

// Reads a caller's weights once, in whatever order and batches they come.
namespace sparsesync {

// What the weights must be.
struct Expectation {
  const Schema* schema = nullptr;
  Casting casting = Casting::kNone;
  Sides sides;
  const Division* division = nullptr;  // Of these weights, if ranks may hold the same blocks.
};

// Throws MismatchError unless the shards have just the expected names, dtypes and shapes.
void require_expected(const std::vector<ShardInfo>& shards, const Expectation& expected);

// Matches one batch of shards after another to a schema.
class Intake {
 public:
  Intake(const Source& source, const Expectation& expected, Share share = Share::kWhole);

  // The current batch, sorted by tensor and box. Throws MismatchError as early as it can.
  std::vector<Part> take_batch();
  void finish() const;

 private:
  void list_missing(Differences& differences) const;

  const Source& source_;
  Expectation expected_;
  Share share_;
  std::vector<std::optional<std::string>> given_names_;
};

}  // namespace sparsesync
