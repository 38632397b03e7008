#pragma once

#include <string>

#include "analyze/measurements.h"

// What a mean step costs to send, and whether deltas pay.
namespace sparsesync {

// SparseRL-Sync's models. Raw is a 32-bit index and the value. Compressed is a 16-bit gap and a
// share of the value.
double paper_raw_bytes(const StepMeasurements& step);
double paper_compressed_bytes(const StepMeasurements& step);

struct Link {
  double bits_per_second = 1e9;
  int threads = 1;  // On each side.

  [[nodiscard]] double seconds_for(double bytes) const { return 8 * bytes / bits_per_second; }
};

struct Costs {
  Costs(const Measurements& run, const Link& given_link);

  [[nodiscard]] double computing_seconds() const { return encoding_seconds + decoding_seconds; }
  // Nothing overlaps in it.
  [[nodiscard]] double delta_seconds() const {
    return link.seconds_for(delta_bytes) + computing_seconds();
  }
  // Above this, dense weights arrive sooner, if they need no computing at all.
  [[nodiscard]] double break_even_bits_per_second() const;

  Link link;
  double changed_share = 0;
  double dense_bytes = 0;
  double raw_bytes = 0;
  double compressed_bytes = 0;
  double delta_bytes = 0;
  double encoding_seconds = 0;
  double decoding_seconds = 0;
};

struct Verdict {
  std::string_view outcome;  // "pays", "too_dense", "link_too_fast" or "no_change".
  std::string text;
};

Verdict judge(const Costs& costs);

}  // namespace sparsesync
