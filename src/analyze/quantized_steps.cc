#include "analyze/quantized_steps.h"

#include "analyze/units.h"
#include "base/fail.h"

namespace sparsesync {
namespace {

class QuantizedSteps final : public TrainingSteps {
 public:
  QuantizedSteps(std::unique_ptr<TrainingSteps> steps, QuantizationPlan plan)
      : steps_(std::move(steps)),
        plan_(std::move(plan)),
        schema_(plan_.quantized(steps_->schema())) {
    plan_.require_effect(schema_);
    if (schema_ == steps_->schema())
      fail<std::invalid_argument>("the run is quantized already. Leave out --quantize");
  }

  [[nodiscard]] const Schema& schema() const override { return schema_; }
  [[nodiscard]] std::size_t count() const override { return steps_->count(); }
  [[nodiscard]] std::vector<std::string> notes() const override {
    std::vector<std::string> notes = steps_->notes();
    for (const std::string& text : plan_.advice_on(schema_)) notes.push_back("Note that " + text);
    return notes;
  }

  void visit(std::size_t number, CallContext& context,
             const std::function<void(const TrainingStep&)>& visitor) override {
    steps_->visit(number, context, [&](const TrainingStep& step) {
      CastSource before = view_of(step.before);
      CastSource after = view_of(step.after);
      const QuantizedSource old_codes(before, std::cref(plan_), Coverage::kWhole, context);
      const QuantizedSource new_codes(after, std::cref(plan_), Coverage::kWhole, context);
      visitor({step.label, TensorMap(old_codes, schema_), TensorMap(new_codes, schema_)});
    });
  }

 private:
  static CastSource view_of(const TensorMap& map) {
    return {map.source(), map.schema(), match_shards(map.source().shards(), {&map.schema()}).parts};
  }

  std::unique_ptr<TrainingSteps> steps_;
  QuantizationPlan plan_;
  Schema schema_;
};

double mean_delta_bytes(const Measurements& run) {
  std::uint64_t bytes = 0;
  for (const StepMeasurements& step : run.steps) bytes += step.delta_bytes;
  return static_cast<double>(bytes) / static_cast<double>(run.steps.size());
}

// The mean of the coded bytes of the tensors that the other run has otherwise, or not at all.
double mean_bytes_unlike(const Measurements& run, const Schema& other) {
  std::uint64_t bytes = 0;
  for (std::size_t tensor = 0; tensor < run.schema.size(); ++tensor) {
    const std::optional<std::size_t> found = other.find(run.schema[tensor].name);
    if (!found || other[*found].dtype != run.schema[tensor].dtype)
      bytes += run.tensors[tensor].tally.bytes;
  }
  return static_cast<double>(bytes) / static_cast<double>(run.steps.size());
}

}  // namespace

std::unique_ptr<TrainingSteps> quantize_steps(std::unique_ptr<TrainingSteps> steps,
                                              QuantizationPlan plan) {
  return std::make_unique<QuantizedSteps>(std::move(steps), std::move(plan));
}

void add_comparison(Json& summary, Quantization scheme, const Measurements& quantized,
                    const Measurements& plain) {
  const double layers = mean_bytes_unlike(quantized, plain.schema);
  const double plain_layers = mean_bytes_unlike(plain, quantized.schema);
  summary["quantized"] = {{"scheme", quantization_name(scheme)},
                          {"bytes", mean_delta_bytes(quantized)},
                          {"plain_bytes", mean_delta_bytes(plain)},
                          {"layer_bytes", layers},
                          {"plain_layer_bytes", plain_layers}};
  summary["notes"].push_back(fmt::format(
      "These figures are for the weights as {}. A step takes {}, and {} without quantizing. Of "
      "that, "
      "the quantized layers take {} with their scales, and {} without quantizing.",
      quantization_name(scheme), format_bytes(mean_delta_bytes(quantized)),
      format_bytes(mean_delta_bytes(plain)), format_bytes(layers), format_bytes(plain_layers)));
}

}  // namespace sparsesync
