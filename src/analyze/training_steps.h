#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/call_context.h"
#include "tensor/tensor_map.h"

namespace sparsesync {

struct StepLabel {
  std::string from;
  std::string to;
  std::optional<std::string> metadata;  // A stream's JSON object.
};

// Two consecutive sets of weights, with the same tensors. Both are there only during the visit.
struct TrainingStep {
  StepLabel label;
  const TensorMap& before;
  const TensorMap& after;
  std::optional<std::uint64_t> stored_bytes;  // Of a stream's delta.
};

// The steps of a training run, oldest first. There is at least one.
class TrainingSteps {
 public:
  virtual ~TrainingSteps() = default;

  [[nodiscard]] virtual const Schema& schema() const = 0;
  [[nodiscard]] virtual std::size_t count() const = 0;
  // What a reader of the figures must know about these steps.
  [[nodiscard]] virtual std::vector<std::string> notes() const = 0;
  // Is called with each number in turn.
  virtual void visit(std::size_t number, CallContext& context,
                     const std::function<void(const TrainingStep&)>& visitor) = 0;
};

}  // namespace sparsesync
