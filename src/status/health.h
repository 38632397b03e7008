#pragma once

#include "follow/worker_state.h"
#include "stream/reader.h"

namespace sparsesync {

inline std::optional<double> age_at(double now, std::optional<double> then) {
  return then ? std::optional(std::max(now - *then, 0.0)) : std::nullopt;
}

// The means are over the recent deltas.
struct StreamHealth {
  double time = 0;  // At which it was read.
  ManifestPtr newest;
  std::optional<double> age_seconds;
  std::optional<double> interval_seconds;  // The median between recent versions.
  std::optional<double> limit_seconds;     // Beyond which a trainer or a worker is late.
  std::optional<double> mean_bytes;
  std::optional<double> changed_share;
  std::uint64_t dense_bytes = 0;

  [[nodiscard]] bool is_late() const { return limit_seconds && age_seconds > limit_seconds; }
};

struct WorkerHealth {
  WorkerState state;
  std::optional<std::uint64_t> lag;   // In versions.
  std::optional<double> lag_seconds;  // The age of the first version that it wants and lacks.
  std::string problem;                // Empty if it is healthy.
};

struct Health {
  double time = 0;                     // Of this look, in seconds since 1970.
  std::optional<StreamHealth> stream;  // Absent if it cannot be read.
  std::string problem;                 // Of the store, or of the trainer.
  std::vector<WorkerHealth> workers;

  // Each begins with what it is about.
  [[nodiscard]] std::vector<std::string> problems() const;
  [[nodiscard]] std::optional<double> age_of(std::optional<double> then) const {
    return age_at(time, then);
  }
};

// Judges a stream's trainer and workers. A second look reads only what is new. One thread at a time
// may call.
class HealthCheck {
 public:
  using Workers = std::function<std::vector<WorkerState>()>;

  // Without `max_age`, the limit follows from the stream's own pace.
  HealthCheck(std::shared_ptr<Store> store, std::optional<Seconds> max_age)
      : reader_(std::move(store)), max_age_(max_age) {}

  // A failure of the store is part of the result. It may be read twice.
  Health assess(const Workers& ask_workers, Seconds time_for_store, const Deadline& deadline);

 private:
  void look_at_store(Health& health, const std::function<void()>& look);
  StreamHealth read_stream(const Deadline& deadline);
  // `stream` is from before the worker answered, and it can be no further than `head`.
  void judge(WorkerHealth& worker, const StreamHealth& stream, const Manifest& head,
             const Deadline& deadline);
  // Null if it is lost.
  ManifestPtr manifest(std::uint64_t version, const Deadline& deadline);

  StreamReader reader_;
  std::optional<Seconds> max_age_;
  std::map<std::uint64_t, ManifestPtr> used_;  // By this look.
  std::map<std::uint64_t, ManifestPtr> known_;
};

// Of its deltas, anchors and spans. Absent for a store that cannot be listed.
std::optional<std::uint64_t> stored_bytes(Store& store, const Deadline& deadline);

}  // namespace sparsesync
