#include "status/health.h"

#include <algorithm>

#include "analyze/units.h"
#include "checkpoint/watcher.h"
#include "format/keys.h"
#include "http/url.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kRecentVersions = 20;
// A run often begins with its base and a first version in a burst.
constexpr std::size_t kFewestIntervals = 3;
constexpr double kLateIntervals = 5;
constexpr double kShortestLimitSeconds = 5;
// For workers, while the stream is too young to have a pace.
constexpr double kFirstLagLimitSeconds = 600;

std::optional<double> time_saved(const Manifest& manifest) {
  const Json metadata = object_or_null(manifest.metadata);
  const auto time = metadata.find(kSaveTimeKey);
  return time != metadata.end() && time->is_number() ? std::optional(time->get<double>() / 1e9)
                                                     : std::nullopt;
}

std::optional<double> median_interval(const std::vector<ManifestPtr>& recent) {
  std::vector<double> intervals;
  for (std::size_t i = 1; i < recent.size(); ++i) {
    const Manifest& earlier = *recent[i - 1];
    const Manifest& later = *recent[i];
    if (!earlier.time || !later.time) continue;
    // A backlog of checkpoints is published in a burst, which is not the trainer's pace.
    const std::optional<double> saved = time_saved(later);
    const double between_saves = saved ? age_at(*saved, time_saved(earlier)).value_or(0) : 0;
    intervals.push_back(std::max(*later.time - *earlier.time, between_saves));
  }
  if (intervals.size() < kFewestIntervals) return std::nullopt;
  std::ranges::sort(intervals);
  return intervals[intervals.size() / 2];
}

std::string describe_lateness(const StreamHealth& stream, const Store& store) {
  const bool may_be_relay = scheme_of(store.name()).starts_with("http");
  return fmt::format(
      "nothing has come from the trainer for {}, since version {}. The limit is {}.{}",
      format_seconds(stream.age_seconds.value()), stream.newest->version,
      format_seconds(stream.limit_seconds.value()),
      may_be_relay ? " If the store is a relay, its link may be down instead." : "");
}

std::string own_problem(const WorkerState& state) {
  if (!state.is_answering) return "does not answer";
  if (state.version || !state.problem.empty()) return printable(state.problem);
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

Health HealthCheck::assess(const Workers& ask_workers, Seconds time_for_store,
                           const Deadline& deadline) {
  Health health;
  // The store comes first, or a worker would be blamed for what came while another was slow.
  look_at_store(health, [&] { health.stream = read_stream(deadline.within(time_for_store)); });
  const std::optional<StreamHealth> when_asked = health.stream;
  for (WorkerState& state : ask_workers()) {
    std::string problem = own_problem(state);
    health.workers.push_back({.state = std::move(state), .problem = std::move(problem)});
  }
  health.time = deadline.runtime().wall_time().count();
  if (!when_asked) return health;
  look_at_store(health, [&] {
    const Deadline patience = deadline.within(time_for_store);
    const auto is_ahead = [&](const WorkerHealth& worker) {
      return worker.state.version > when_asked->newest->version;
    };
    if (std::ranges::any_of(health.workers, is_ahead)) {
      known_.merge(std::exchange(used_, {}));
      health.stream = read_stream(patience);
    }
    const StreamHealth& stream = health.stream.value();
    if (stream.is_late()) health.problem = describe_lateness(stream, reader_.store());
    for (WorkerHealth& worker : health.workers)
      judge(worker, *when_asked, *stream.newest, patience);
    known_ = std::exchange(used_, {});
    reader_.keep_only(stream.newest->version);
  });
  return health;
}

void HealthCheck::look_at_store(Health& health, const std::function<void()>& look) {
  try {
    look();
  } catch (const Error& error) {
    health.stream.reset();
    health.problem = error.what();
    used_.clear();
  }
}

StreamHealth HealthCheck::read_stream(const Deadline& deadline) {
  const double now = deadline.runtime().wall_time().count();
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
  StreamHealth stream{now, head, age_at(now, head->time), median_interval(recent)};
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

void HealthCheck::judge(WorkerHealth& worker, const StreamHealth& stream, const Manifest& head,
                        const Deadline& deadline) {
  const WorkerState& state = worker.state;
  if (!state.version) return;
  const std::uint64_t held = *state.version;
  const std::uint64_t newest = stream.newest->version;
  const auto complain = [&](std::string problem) {
    if (worker.problem.empty()) worker.problem = std::move(problem);
  };
  const ManifestPtr same = held <= head.version ? manifest(held, deadline) : nullptr;
  if (same ? same->digest != state.digest : held > head.version)
    return complain(fmt::format("holds a version {} that is not this stream's", held));

  worker.lag = newest - std::min(held, newest);
  worker.lag_seconds = 0;
  const std::uint64_t wanted =
      state.stride == 0 ? UINT64_MAX : (held / state.stride + 1) * state.stride;
  if (wanted > newest) return;
  const ManifestPtr next = manifest(wanted, deadline);
  worker.lag_seconds = next ? age_at(stream.time, next->time) : std::nullopt;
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
