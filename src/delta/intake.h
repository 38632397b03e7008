#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "delta/division.h"
#include "delta/part_sums.h"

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

// The cells in another dtype: in `scratch`, or in place if it is the same.
Bytes cast_to(DType to, DType from, Bytes cells, Buffer& scratch);
// Source::read, with a cast if need be.
Bytes read_as(const Source& source, std::size_t shard, const Box& box, DType dtype,
              Buffer& scratch);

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

// Receives a copy of the weights.
class Sink {
 public:
  virtual ~Sink() = default;
  // Returns the block's slot. It may be asked about a tensor again.
  virtual std::size_t admit(const TensorSpec& tensor, const Box& block) = 0;
  // Several threads may write disjoint boxes at once.
  virtual void overwrite(std::size_t slot, const Box& box, Bytes cells) = 0;
};

struct SurveyOptions {
  // Without a schema, the weights make their own. A tensor then takes the dtype that `preferred`
  // has for it, if the casting allows that, and any other float takes `dtype`.
  Expectation expected;
  const Schema* preferred = nullptr;
  std::optional<DType> dtype;
  Sink* copy_to = nullptr;
};

struct Survey {
  Schema schema;
  TensorDigests digests;

  [[nodiscard]] Hash128 digest() const { return model_digest(schema, digests); }
};

// The schema that shards make of their own.
Schema cast_schema(std::vector<ShardInfo> shards, const SurveyOptions& options);

// Collective. Several ranks need an expected schema.
Survey survey(Source& source, Work& work, const SurveyOptions& options = {});

}  // namespace sparsesync
