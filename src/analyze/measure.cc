#include "analyze/measure.h"

#include "analyze/change_marks.h"
#include "analyze/trial.h"
#include "backend/host/reading.h"
#include "base/thread_scratch.h"
#include "delta/digests.h"
#include "format/bucket.h"
#include "model/casts.h"
#include "tensor/matching.h"

namespace sparsesync {
namespace {

struct TileMeasurements {
  std::uint64_t changed = 0;
  std::uint64_t changed_earlier = 0;
  Buffer payload;
  Seconds encoding{0};
  Seconds decoding{0};
  std::uint64_t first_expert = 0;  // Among the tensor's.
  std::vector<std::uint64_t> changed_by_expert;
  PrecisionTallies precisions;
};

std::uint64_t f32_cells_if_most(const Schema& schema) {
  std::uint64_t cells = 0;
  for (const TensorSpec& tensor : schema.tensors()) {
    if (tensor.dtype == DType::kF32) cells += volume(tensor.shape);
  }
  return 2 * cells > schema.total_cells() ? cells : 0;
}

// A tile is a row-major range, so it lies within one expert or holds whole ones.
void count_by_expert(const Experts& experts, const Box& tile,
                     std::span<const std::uint32_t> positions, TileMeasurements& out) {
  const bool is_fused = experts.count > 1;
  out.first_expert = is_fused ? tile.offset[0] : 0;
  out.changed_by_expert.resize(is_fused ? tile.extent[0] : 1);
  const auto cells = static_cast<std::uint32_t>(volume(tile.extent) / out.changed_by_expert.size());
  for (const std::uint32_t position : positions) ++out.changed_by_expert[position / cells];
}

class Meter {
 public:
  Meter(const TrainingSteps& steps, const MeasureOptions& options) : given_(steps.schema()) {
    result_.schema = cast_schema(given_.whole_shards(), choose_dtypes(options.dtype));
    result_.is_cast = result_.schema != given_;
    result_.f32_cells = f32_cells_if_most(given_);
    result_.notes = steps.notes();
    for (std::size_t tensor = 0; tensor < given_.size(); ++tensor) {
      parts_.push_back({tensor, whole_box(given_.cells(tensor))});
      TensorMeasurements& measured = result_.tensors.emplace_back();
      measured.role = role_of(given_[tensor]);
      if (measured.role.experts) measured.changed_by_expert.resize(measured.role.experts->count);
    }
    if (steps.count() > 1) marks_.emplace(given_, options.temporary_folder);
  }

  void add(const TrainingStep& step, CallContext& context) {
    StepMeasurements& totals = result_.steps.emplace_back();
    totals.label = step.label;
    std::vector<bool> has_changed(given_.size());
    BucketBuilder buckets(result_.schema, 0, kGrowingBuckets,
                          [&](const Buffer& bucket) { totals.delta_bytes += bucket.size(); });
    map_chunks(
        given_, parts_, context, {"comparing the weights"},
        [&](const Chunk& tile) { return measure_tile(step, tile); },
        [&](const Chunk& tile, const TileMeasurements& measured) {
          count(tile.tensor, measured, totals);
          if (measured.changed == 0) return;
          has_changed[tile.tensor] = true;
          buckets.add(parts_[tile.part], tile.tile, measured.payload, measured.changed);
        });
    // Only its size matters.
    const Table table{
        .from = Hash128(), .digests = TensorDigests(given_.size()), .buckets = buckets.finish()};
    totals.delta_bytes += make_table_frame(table).size();
    if (step.stored_bytes && !result_.is_cast) totals.delta_bytes = *step.stored_bytes;
    for (std::size_t tensor = 0; tensor < given_.size(); ++tensor) {
      ++(has_changed[tensor] ? result_.tensors[tensor].steps_changed : totals.unchanged_tensors);
    }
  }

  Measurements finish() { return std::move(result_); }

 private:
  TileMeasurements measure_tile(const TrainingStep& step, const Chunk& tile) {
    thread_local auto& scratch = make_thread_scratch<std::array<Buffer, 4>>();
    const DType given = given_[tile.tensor].dtype;
    const TensorSpec& sent = result_.schema[tile.tensor];
    const Bytes before = step.before.read(tile.tensor, tile.box, scratch[0]);
    const Bytes after = step.after.read(tile.tensor, tile.box, scratch[1]);
    Trial trial = try_codec(sent, tile.box, cast_to(sent.dtype, given, before, scratch[2]),
                            cast_to(sent.dtype, given, after, scratch[3]));
    TileMeasurements out{.changed = trial.positions.size(),
                         .changed_earlier = marks_ ? marks_->mark(tile, trial.positions) : 0,
                         .payload = std::move(trial.payload),
                         .encoding = trial.encoding,
                         .decoding = trial.decoding};
    if (const std::optional<Experts>& experts = result_.tensors[tile.tensor].role.experts) {
      count_by_expert(*experts, tile.box, trial.positions, out);
    }
    if (result_.f32_cells != 0 && given == DType::kF32) {
      out.precisions = try_precisions(before, after);
    }
    return out;
  }

  void count(std::size_t tensor, const TileMeasurements& tile, StepMeasurements& step) {
    TensorMeasurements& measured = result_.tensors[tensor];
    measured.tally += {tile.changed, tile.payload.size()};
    for (std::size_t i = 0; i < tile.changed_by_expert.size(); ++i) {
      measured.changed_by_expert[tile.first_expert + i] += tile.changed_by_expert[i];
    }
    step.changed += tile.changed;
    step.changed_earlier += tile.changed_earlier;
    step.value_bytes += tile.changed * cell_bytes(result_.schema[tensor].dtype);
    step.changed_by_kind[static_cast<std::size_t>(measured.role.kind)] += tile.changed;
    for (std::size_t i = 0; i < kPrecisions.size(); ++i) step.precisions[i] += tile.precisions[i];
    result_.encoding += tile.encoding;
    result_.decoding += tile.decoding;
  }

  const Schema& given_;
  std::vector<Part> parts_;
  std::optional<ChangeMarks> marks_;
  Measurements result_;
};

}  // namespace

Measurements measure(TrainingSteps& steps, const MeasureOptions& options) {
  Meter meter(steps, options);
  for (std::size_t number = 0; number < steps.count(); ++number) {
    // Fetching and verifying come before the comparison, and stand still.
    bool is_comparing = false;
    double steps_done = static_cast<double>(number);
    CallOptions call = options.call;
    call.on_progress = [&](double share) {
      if (is_comparing) steps_done = static_cast<double>(number) + share;
      if (options.call.on_progress) {
        options.call.on_progress(steps_done / static_cast<double>(steps.count()));
      }
    };
    CallContext context(options.threads, Deadline(call));
    steps.visit(number, context, [&](const TrainingStep& step) {
      is_comparing = true;
      meter.add(step, context);
      is_comparing = false;
    });
  }
  return meter.finish();
}

}  // namespace sparsesync
