#include "analyze/costs.h"

#include <fmt/core.h>

#include <algorithm>

#include "analyze/units.h"

namespace sparsesync {
namespace {

constexpr double kPaperValueShare = 0.65;  // The paper gives 0.6 to 0.7.
// Compressing a full copy gives 1.5 already, with no state on either side.
constexpr double kLeastWorthwhileRatio = 2;

}  // namespace

double paper_raw_bytes(const StepMeasurements& step) {
  return 4.0 * step.changed + step.value_bytes;
}

double paper_compressed_bytes(const StepMeasurements& step) {
  return 2.0 * step.changed + kPaperValueShare * step.value_bytes;
}

Costs::Costs(const Measurements& run, const Link& given_link)
    : link(given_link), dense_bytes(run.schema.dense_bytes()) {
  const auto steps = static_cast<double>(run.steps.size());
  for (const StepMeasurements& step : run.steps) {
    changed_share += fraction(step.changed, run.schema.total_cells()) / steps;
    raw_bytes += paper_raw_bytes(step) / steps;
    compressed_bytes += paper_compressed_bytes(step) / steps;
    delta_bytes += step.delta_bytes / steps;
  }
  encoding_seconds = run.encoding.count() / steps / link.threads;
  decoding_seconds = run.decoding.count() / steps / link.threads;
}

double Costs::break_even_bits_per_second() const {
  return fraction(8 * std::max(dense_bytes - delta_bytes, 0.0), computing_seconds());
}

Verdict judge(const Costs& costs) {
  if (costs.changed_share == 0) {
    return {"no_change",
            "No weight changed, so there is nothing to judge deltas by. Check that these are "
            "different steps of a run, and that it trains these tensors."};
  }
  const double ratio = costs.dense_bytes / costs.delta_bytes;
  const std::string sizes =
      fmt::format("{} of the weights change in a step, which takes {} instead of {}",
                  format_share(costs.changed_share), format_bytes(costs.delta_bytes),
                  format_bytes(costs.dense_bytes));
  if (ratio < kLeastWorthwhileRatio) {
    return {"too_dense",
            fmt::format("Deltas will not pay. {}. Sending whole weights is as good.", sizes)};
  }
  const double dense_seconds = costs.link.seconds_for(costs.dense_bytes);
  const std::string times =
      fmt::format("a sync takes {} instead of {}", format_seconds(costs.delta_seconds()),
                  format_seconds(dense_seconds));
  const std::string bandwidth = format_bandwidth(costs.link.bits_per_second);
  if (costs.delta_seconds() >= dense_seconds) {
    return {
        "link_too_fast",
        fmt::format("Deltas will not pay in time at {}: {}. They still save bytes: {}. They "
                    "are faster below {}, and each further thread or rank raises that.",
                    bandwidth, times, sizes, format_bandwidth(costs.break_even_bits_per_second()))};
  }
  return {"pays", fmt::format("Deltas pay. {}: {} smaller. At {}, {}.", sizes, format_ratio(ratio),
                              bandwidth, times)};
}

}  // namespace sparsesync
