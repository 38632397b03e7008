#include "analyze/summary.h"

#include <fmt/core.h>

#include <map>
#include <tuple>

#include "analyze/units.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

// Some tensors, or parts of them, over all steps.
struct Pool {
  std::uint64_t tensors = 0;
  std::uint64_t cells = 0;
  Tally tally;

  void add(std::uint64_t more_cells, const Tally& more) {
    ++tensors;
    cells += more_cells;
    tally += more;
  }
};

class Summarizer {
 public:
  Summarizer(const Measurements& run, const Link& link) : run_(run), costs_(run, link) {
    for (std::size_t tensor = 0; tensor < run.tensors.size(); ++tensor) {
      const TensorMeasurements& measured = run.tensors[tensor];
      kinds_[static_cast<std::size_t>(measured.role.kind)].add(cells_of(tensor), measured.tally);
    }
    for (const StepMeasurements& step : run.steps) {
      for (std::size_t i = 0; i < kPrecisions.size(); ++i) precisions_[i] += step.precisions[i];
    }
  }

  [[nodiscard]] Json all() const {
    const Verdict verdict = judge(costs_);
    return {{"outcome", verdict.outcome},
            {"verdict", verdict.text},
            {"notes", notes()},
            {"elements", run_.schema.total_cells()},
            {"changed_share", costs_.changed_share},
            {"changed_earlier_share", changed_earlier_share()},
            {"bits_per_second", costs_.link.bits_per_second},
            {"break_even_bits_per_second", costs_.break_even_bits_per_second()},
            {"threads", costs_.link.threads},
            {"encode_seconds", costs_.encoding_seconds},
            {"decode_seconds", costs_.decoding_seconds},
            {"methods", methods()},
            {"steps", steps()},
            {"kinds", kinds()},
            {"experts", experts()},
            {"precisions", precisions()},
            {"tensors", tensors()},
            {"unchanged_tensors", unchanged_tensors()}};
  }

 private:
  [[nodiscard]] std::uint64_t cells_of(std::size_t tensor) const {
    return volume(run_.schema.cells(tensor));
  }
  [[nodiscard]] double per_step(std::uint64_t total) const {
    return fraction(total, run_.steps.size());
  }
  [[nodiscard]] Json figures(std::uint64_t cells, const Tally& tally) const {
    return {{"elements", cells},
            {"changed_share", fraction(per_step(tally.changed), cells)},
            {"bytes", per_step(tally.bytes)}};
  }

  [[nodiscard]] bool holds_adapter() const {
    std::uint64_t cells = 0;
    for (std::size_t tensor = 0; tensor < run_.tensors.size(); ++tensor) {
      if (run_.schema[tensor].name.find(".lora_") != std::string::npos) cells += cells_of(tensor);
    }
    return 2 * cells > run_.schema.total_cells();
  }

  [[nodiscard]] std::vector<std::string> notes() const {
    std::vector<std::string> notes = run_.notes;
    if (holds_adapter()) {
      notes.emplace_back(
          "This is a LoRA adapter, which is small and changes nearly everywhere. If the workers "
          "run "
          "merged weights, measure those instead.");
    }
    if (run_.f32_cells == 0 || run_.is_cast) return notes;
    static_assert(kPrecisions[1] == DType::kBF16);
    notes.push_back(fmt::format(
        "These weights are FP32, in which few updates round away. Workers mostly run BF16, in "
        "which {} change: pass --dtype BF16 to see what that costs.",
        format_share(fraction(per_step(precisions_[1].changed), run_.f32_cells))));
    return notes;
  }

  // The first step has no earlier one, and is left out.
  [[nodiscard]] Json changed_earlier_share() const {
    std::uint64_t changed = 0;
    std::uint64_t earlier = 0;
    for (const StepMeasurements& step : std::span(run_.steps).subspan(1)) {
      changed += step.changed;
      earlier += step.changed_earlier;
    }
    return changed == 0 ? Json() : Json(fraction(earlier, changed));
  }

  [[nodiscard]] Json methods() const {
    const auto method = [&](const char* name, double bytes, double computing_seconds) {
      const double transfer_seconds = costs_.link.seconds_for(bytes);
      return Json{{"method", name},
                  {"bytes", bytes},
                  {"transfer_seconds", transfer_seconds},
                  {"sync_seconds", transfer_seconds + computing_seconds}};
    };
    return {method("dense", costs_.dense_bytes, 0), method("paper, raw", costs_.raw_bytes, 0),
            method("paper, compressed", costs_.compressed_bytes, 0),
            method("sparsesync", costs_.delta_bytes, costs_.computing_seconds())};
  }

  [[nodiscard]] Json steps() const {
    Json rows = Json::array();
    const std::uint64_t cells = run_.schema.total_cells();
    std::uint64_t ever_changed = 0;
    for (const StepMeasurements& step : run_.steps) {
      ever_changed += step.changed - step.changed_earlier;
      const bool has_earlier_share = !rows.empty() && step.changed != 0;
      rows.push_back(
          {{"from", step.label.from},
           {"to", step.label.to},
           {"metadata", step.label.metadata ? Json::parse(*step.label.metadata) : Json::object()},
           {"changed", step.changed},
           {"changed_share", fraction(step.changed, cells)},
           {"changed_earlier_share",
            has_earlier_share ? Json(fraction(step.changed_earlier, step.changed)) : Json()},
           {"ever_changed_share", fraction(ever_changed, cells)},
           {"unchanged_tensors", step.unchanged_tensors},
           {"bytes", step.delta_bytes},
           {"paper_raw_bytes", paper_raw_bytes(step)},
           {"paper_compressed_bytes", paper_compressed_bytes(step)},
           {"kinds", shares_by_kind(step)},
           {"precisions", shares_by_precision(step)}});
    }
    return rows;
  }

  [[nodiscard]] Json shares_by_kind(const StepMeasurements& step) const {
    Json shares = Json::object();
    for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
      if (kinds_[kind].tensors == 0) continue;
      shares[kLayerKindNames[kind]] = fraction(step.changed_by_kind[kind], kinds_[kind].cells);
    }
    return shares;
  }

  [[nodiscard]] Json shares_by_precision(const StepMeasurements& step) const {
    Json shares = Json::object();
    for (std::size_t i = 0; i < kPrecisions.size() && run_.f32_cells != 0; ++i) {
      shares[dtype_name(kPrecisions[i])] = fraction(step.precisions[i].changed, run_.f32_cells);
    }
    return shares;
  }

  [[nodiscard]] Json kinds() const {
    Json rows = Json::array();
    for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
      const Pool& pool = kinds_[kind];
      if (pool.tensors == 0) continue;
      rows.push_back(figures(pool.cells, pool.tally));
      rows.back().update({{"kind", kLayerKindNames[kind]}, {"tensors", pool.tensors}});
    }
    return rows;
  }

  [[nodiscard]] Json experts() const {
    std::map<std::tuple<std::optional<std::uint64_t>, std::string_view, std::uint64_t>, Pool> pools;
    for (std::size_t tensor = 0; tensor < run_.tensors.size(); ++tensor) {
      const TensorMeasurements& measured = run_.tensors[tensor];
      const std::optional<Experts>& held = measured.role.experts;
      for (std::uint64_t i = 0; held && i < held->count; ++i) {
        pools[{measured.role.layer, held->group, held->first + i}].add(
            cells_of(tensor) / held->count, {measured.changed_by_expert[i]});
      }
    }
    Json rows = Json::array();
    for (const auto& [key, pool] : pools) {
      rows.push_back({{"layer", or_null(std::get<0>(key))},
                      {"group", std::get<1>(key)},
                      {"expert", std::get<2>(key)},
                      {"elements", pool.cells},
                      {"changed_share", fraction(per_step(pool.tally.changed), pool.cells)}});
    }
    return rows;
  }

  [[nodiscard]] Json precisions() const {
    Json rows = Json::array();
    for (std::size_t i = 0; i < kPrecisions.size() && run_.f32_cells != 0; ++i) {
      rows.push_back(figures(run_.f32_cells, precisions_[i]));
      rows.back().update({{"dtype", dtype_name(kPrecisions[i])},
                          {"dense_bytes", run_.f32_cells * cell_bytes(kPrecisions[i])}});
    }
    return rows;
  }

  [[nodiscard]] Json tensors() const {
    Json rows = Json::array();
    for (std::size_t tensor = 0; tensor < run_.tensors.size(); ++tensor) {
      const TensorSpec& spec = run_.schema[tensor];
      const TensorMeasurements& measured = run_.tensors[tensor];
      rows.push_back(figures(cells_of(tensor), measured.tally));
      rows.back().update({{"name", spec.name},
                          {"dtype", dtype_name(spec.dtype)},
                          {"shape", spec.shape},
                          {"kind", kLayerKindNames[static_cast<std::size_t>(measured.role.kind)]},
                          {"layer", or_null(measured.role.layer)},
                          {"steps_changed", measured.steps_changed}});
    }
    return rows;
  }

  [[nodiscard]] std::vector<std::string> unchanged_tensors() const {
    std::vector<std::size_t> unchanged = run_.schema.all();
    std::erase_if(unchanged, [&](std::size_t i) { return run_.tensors[i].steps_changed != 0; });
    return run_.schema.names(unchanged);
  }

  const Measurements& run_;
  Costs costs_;
  std::array<Pool, kLayerKindNames.size()> kinds_;
  PrecisionTallies precisions_;
};

}  // namespace

Json summarize(const Measurements& run, const Link& link) {
  return Summarizer(run, link).all();
}

}  // namespace sparsesync
