#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "delta/chunks.h"
#include "delta/digest.h"
#include "tensor/layout.h"

// Reads a caller's weights once, in whatever order and batches they come.
namespace sparsesync {

// What the weights must be.
struct Expectation {
  const Schema* schema = nullptr;
  Casting casting = Casting::kNone;
  Sides sides;
};

// Matches one batch of shards after another to a schema.
class Intake {
 public:
  // With `is_partial`, other ranks may hold what this one lacks.
  Intake(const Source& source, const Expectation& expected, bool is_partial = false);

  // The current batch, sorted by tensor and box, so that replicas are neighbours. Throws
  // MismatchError as early as it can.
  std::vector<Part> take_batch();
  void finish() const;

 private:
  void list_missing(Differences& differences) const;

  const Source& source_;
  Expectation expected_;
  bool is_partial_;
  std::vector<std::optional<std::string>> given_names_;
};

[[nodiscard]] inline bool repeats_previous(std::span<const Part> parts, std::size_t part) {
  return part > 0 && parts[part].tensor == parts[part - 1].tensor &&
         parts[part].box == parts[part - 1].box;
}

// Receives weights as whole tensors.
class Sink {
 public:
  virtual ~Sink() = default;
  // Returns the tensor's slot. It may be asked about a tensor again.
  virtual std::size_t admit(const TensorSpec& tensor) = 0;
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

Survey survey(Source& source, Work& work, const SurveyOptions& options = {});

// The digests of some tensors that a layout holds, and zero for the others.
TensorDigests digest_tensors(const Layout& layout, const std::vector<std::size_t>& held,
                             Work& work);

}  // namespace sparsesync
