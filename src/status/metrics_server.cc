#include "status/metrics_server.h"

#include "base/threads.h"

namespace sparsesync {
namespace {

// Twice this is within the ten seconds that Prometheus gives a scrape.
constexpr Seconds kTimeForStore{4};

using Value = std::optional<double>;

template <typename Number>
Value value_of(const std::optional<Number>& number) {
  return number ? Value(static_cast<double>(*number)) : std::nullopt;
}

// Prometheus escapes only the backslash, the quote and the line feed, which printable() has.
std::string label_for(const std::string& name) {
  std::string label;
  for (const char letter : printable(name)) {
    if (letter == '\\' || letter == '"') label += '\\';
    label += letter;
  }
  return fmt::format("{{worker=\"{}\"}}", label);
}

void add_stream_metrics(const Health& health, std::vector<Metric>& all) {
  const auto add = [&](std::string_view name, const char* help, Value value) {
    if (value) all.emplace_back(fmt::format("sparsesync_stream_{}", name), help, *value);
  };
  add("up", "Whether the stream can be read.", health.stream.has_value());
  if (!health.stream) return;
  const StreamHealth& stream = *health.stream;
  add("version", "The newest version.", stream.newest->version);
  add("age_seconds", "The time since the newest version was committed.", stream.age_seconds);
  add("interval_seconds", "The median time between recent versions.", stream.interval_seconds);
  add("late", "Whether the trainer has been silent for too long.", stream.is_late());
  add("delta_bytes", "The mean size of the recent deltas.", stream.mean_bytes);
  add("changed_ratio", "The mean share of elements that they change.", stream.changed_share);
}

void add_worker_metrics(const Health& health, std::vector<Metric>& all) {
  using Worker = const WorkerHealth&;
  const auto add = [&](std::string_view name, const char* help,
                       const std::function<Value(Worker)>& read) {
    for (Worker worker : health.workers) {
      if (const Value value = read(worker))
        all.emplace_back(fmt::format("sparsesync_worker_{}{}", name, label_for(worker.state.name)),
                         help, *value);
    }
  };
  add("up", "Whether it answers.", [](Worker one) { return one.state.is_answering; });
  add("healthy", "Whether it answers, holds a verified version and keeps up.",
      [](Worker one) { return one.problem.empty(); });
  add("version", "The version that it holds.",
      [](Worker one) { return value_of(one.state.version); });
  add("lag_versions", "How many versions it is behind.",
      [](Worker one) { return value_of(one.lag); });
  add("lag_seconds", "The age of the first version that it lacks.",
      [](Worker one) { return one.lag_seconds; });
  add("verified_age_seconds", "The time since its weights were verified.",
      [&](Worker one) { return health.age_of(one.state.verified_time); });
  add("fetch_seconds", "How long its last update waited for the store.",
      [](Worker one) { return one.state.fetch_seconds; });
  add("verify_seconds", "How long its last update took to decode and verify.",
      [](Worker one) { return one.state.verify_seconds; });
  add("pause_seconds", "How long its last update paused it.",
      [](Worker one) { return one.state.pause_seconds; });
  add("updates_total", "The updates that it has taken.",
      [](Worker one) { return one.state.updates; });
  add("repairs_total", "The times that its weights were found wrong, and repaired.",
      [](Worker one) { return one.state.repairs; });
  add("errors_total", "Its failures.", [](Worker one) { return one.state.errors; });
  add("downloaded_bytes_total", "What it has downloaded.",
      [](Worker one) { return one.state.bytes; });
}

}  // namespace

MetricsServer::MetricsServer(const ServerOptions& options, std::shared_ptr<Store> store,
                             std::optional<Seconds> max_age, Workers workers)
    : workers_(std::move(workers)),
      check_(std::move(store), max_age),
      server_(options),
      thread_(start_thread([this](const std::stop_token& stop) {
        try {
          server_.run(*this, Deadline({.stop = stop}));
        } catch (const std::exception&) {
          return;  // Only its stop ends it.
        }
      })) {}

std::vector<Metric> MetricsServer::metrics() {
  const std::lock_guard lock(check_mutex_);
  const Health health = check_.assess(workers_, kTimeForStore, Deadline());
  std::vector<Metric> all;
  add_stream_metrics(health, all);
  add_worker_metrics(health, all);
  return all;
}

}  // namespace sparsesync
