#include "status/health.h"

#include <algorithm>

#include "analyze/units.h"
#include "format/keys.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kRecentVersions = 20;
// A run often begins with its base and a first version in a burst.
constexpr std::size_t kFewestIntervals = 3;
constexpr double kLateIntervals = 5;
constexpr double kShortestLimitSeconds = 5;
// For workers, while the stream is too young to have a pace.
constexpr double kFirstLagLimitSeconds = 600;

std::optional<double> median_interval(const std::vector<ManifestPtr>& recent) {
  std::vector<double> intervals;
  for (std::size_t i = 1; i < recent.size(); ++i) {
    const std::optional<double> earlier = recent[i - 1]->time;
    const std::optional<double> later = recent[i]->time;
    if (earlier && later) intervals.push_back(std::max(*later - *earlier, 0.0));
  }
  if (intervals.size() < kFewestIntervals) return std::nullopt;
  std::ranges::sort(intervals);
  return intervals[intervals.size() / 2];
}

std::string own_problem(const WorkerState& state) {
  if (!state.is_answering) return "does not answer";
  if (state.version) return state.cannot_verify ? "cannot verify its weights" : "";
  return state.is_paused ? "is paused, and holds no verified version" : "holds no verified version";
}

}  // namespace

std::vector<std::string> Health::problems() const {
  std::vector<std::string> all;
  if (!problem.empty()) all.push_back(problem);
  for (const WorkerHealth& worker : workers) {
    if (!worker.problem.empty())
      all.push_back(fmt::format("{} {}.", quote(worker.state.name), worker.problem));
  }
  return all;
}

Health HealthCheck::assess(std::vector<WorkerState> workers, const Deadline& deadline) {
  Health health{.time = deadline.runtime().wall_time().count()};
  for (WorkerState& state : workers) {
    std::string problem = own_problem(state);
    health.workers.push_back({.state = std::move(state), .problem = std::move(problem)});
  }
  try {
    const StreamHealth& stream = health.stream.emplace(read_stream(health, deadline));
    if (stream.is_late()) {
      health.problem = fmt::format(
          "the trainer has published nothing for {}, since version {}. The limit is {}.",
          format_seconds(stream.age_seconds.value()), stream.newest->version,
          format_seconds(stream.limit_seconds.value()));
    }
    for (WorkerHealth& worker : health.workers) judge(worker, health, deadline);
    known_ = std::exchange(used_, {});
    reader_.keep_only(stream.newest->version);
  } catch (const Error& error) {
    health.stream.reset();
    health.problem = error.what();
    used_.clear();
  }
  return health;
}

StreamHealth HealthCheck::read_stream(const Health& health, const Deadline& deadline) {
  const ManifestPtr head = reader_.require_head(deadline);
  const std::uint64_t first = head->version - std::min(head->version, kRecentVersions);
  std::uint64_t unknown = head->version;
  while (unknown > first && !known_.contains(unknown - 1)) --unknown;
  reader_.read_ahead(unknown, head->version, {.tables = false}, deadline);

  std::vector<ManifestPtr> recent = {used_[head->version] = head};
  for (std::uint64_t version = head->version; version > first; --version) {
    const auto known = known_.find(version - 1);
    // The location may have been reused or restored.
    if (known != known_.end() && known->second->checksum != recent.back()->parent) known_.clear();
    const ManifestPtr earlier = manifest(version - 1, deadline);
    if (!earlier) break;
    recent.push_back(earlier);
  }
  std::ranges::reverse(recent);

  const std::shared_ptr<const Schema> schema = reader_.schema(*head, deadline);
  StreamHealth stream{head, health.age_of(head->time), median_interval(recent)};
  stream.dense_bytes = schema->dense_bytes();
  if (max_age_) {
    stream.limit_seconds = max_age_->count();
  } else if (stream.interval_seconds) {
    stream.limit_seconds =
        std::max(kShortestLimitSeconds, kLateIntervals * *stream.interval_seconds);
  }
  std::erase_if(recent, [](const ManifestPtr& one) { return one->kind != VersionKind::kDelta; });
  const auto count = static_cast<double>(recent.size());
  for (const ManifestPtr& delta : recent) {
    const double share = fraction(delta->changed, schema->total_cells());
    stream.mean_bytes = stream.mean_bytes.value_or(0) + fraction(delta->data.bytes, count);
    stream.changed_share = stream.changed_share.value_or(0) + share / count;
  }
  return stream;
}

void HealthCheck::judge(WorkerHealth& worker, const Health& health, const Deadline& deadline) {
  const WorkerState& state = worker.state;
  if (!state.version) return;
  const StreamHealth& stream = health.stream.value();
  const std::uint64_t held = *state.version;
  const std::uint64_t newest = stream.newest->version;
  const auto complain = [&](std::string problem) {
    if (worker.problem.empty()) worker.problem = std::move(problem);
  };
  // The workers were asked before the store, so none of this stream can be ahead of it.
  const ManifestPtr same = held <= newest ? manifest(held, deadline) : nullptr;
  if (same ? same->digest != state.digest : held > newest)
    return complain(fmt::format("holds a version {} that is not this stream's", held));

  worker.lag = newest - held;
  worker.lag_seconds = 0;
  const std::uint64_t wanted =
      state.stride == 0 ? UINT64_MAX : (held / state.stride + 1) * state.stride;
  if (wanted > newest) return;
  const ManifestPtr next = manifest(wanted, deadline);
  worker.lag_seconds = next ? health.age_of(next->time) : std::nullopt;
  if (worker.lag_seconds > stream.limit_seconds.value_or(kFirstLagLimitSeconds)) {
    complain(fmt::format("is stuck at version {}: version {} came {} ago", held, wanted,
                         format_seconds(worker.lag_seconds.value())));
  }
}

ManifestPtr HealthCheck::manifest(std::uint64_t version, const Deadline& deadline) {
  if (used_.contains(version)) return used_[version];
  ManifestPtr found = known_.contains(version) ? known_[version] : nullptr;
  if (!found) catch_damage([&] { found = reader_.manifest(version, deadline); });
  if (found) used_[version] = found;
  return found;
}

std::optional<std::uint64_t> stored_bytes(Store& store, const Deadline& deadline) {
  try {
    std::uint64_t bytes = 0;
    for (const ObjectInfo& object : store.list(keys::kData, deadline)) bytes += object.bytes;
    return bytes;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace sparsesync
