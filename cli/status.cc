#include <fmt/ranges.h>
#include <unistd.h>

#include "http/url.h"
#include "monitoring.h"
#include "status/survey.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

constexpr Seconds kTimeForServer{3};
constexpr Seconds kTimeForStore{10};
constexpr Seconds kRefreshInterval{2};
// A listing may take many requests.
constexpr Seconds kListingInterval{30};

struct StatusArguments : StoreArguments {
  std::vector<std::string> servers;
  std::string engine = "vllm";
  std::optional<double> max_age;
  bool follow = false;
};

Json or_null_if_empty(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json status_json(const Health& health, std::optional<std::uint64_t> store_bytes) {
  Json servers = Json::array();
  for (const auto& [state, lag, lag_seconds, problem] : health.workers) {
    servers.push_back({{"server", state.name},
                       {"version", or_null(state.version)},
                       {"lag", or_null(lag)},
                       {"lag_seconds", or_null(lag_seconds)},
                       {"paused", state.is_paused},
                       {"verified_age_seconds", or_null(health.age_of(state.verified_time))},
                       {"kind", or_null_if_empty(state.kind)},
                       {"fetch_seconds", or_null(state.fetch_seconds)},
                       {"verify_seconds", or_null(state.verify_seconds)},
                       {"pause_seconds", or_null(state.pause_seconds)},
                       {"repairs", state.repairs},
                       {"error", or_null_if_empty(state.error)},
                       {"error_age_seconds", or_null(health.age_of(state.error_time))},
                       {"problem", or_null_if_empty(problem)}});
  }
  const StreamHealth stream = health.stream.value_or(StreamHealth());
  const ManifestPtr& newest = stream.newest;
  return {{"healthy", health.problems().empty()},
          {"problems", health.problems()},
          {"version", newest ? Json(newest->version) : Json()},
          {"digest", newest ? Json(newest->digest) : Json()},
          {"metadata", newest ? Json::parse(newest->metadata) : Json()},
          {"age_seconds", or_null(stream.age_seconds)},
          {"max_age_seconds", or_null(stream.limit_seconds)},
          {"interval_seconds", or_null(stream.interval_seconds)},
          {"delta_bytes", or_null(stream.mean_bytes)},
          {"changed_share", or_null(stream.changed_share)},
          {"dense_bytes", newest ? Json(stream.dense_bytes) : Json()},
          {"store_bytes", or_null(store_bytes)},
          {"servers", std::move(servers)}};
}

std::string seconds_or_dash(std::optional<double> seconds) {
  return seconds ? format_seconds(*seconds) : "-";
}

std::string stream_text(const StreamHealth& stream, std::optional<std::uint64_t> store_bytes) {
  std::string text = fmt::format("newest  version {}, {}", stream.newest->version,
                                 stream.age_seconds ? format_seconds(*stream.age_seconds) + " ago"
                                                    : "from a publisher that records no times");
  if (stream.newest->metadata != "{}") text += ", " + printable(stream.newest->metadata);
  if (stream.interval_seconds)
    text += "\nrate    one every " + format_seconds(*stream.interval_seconds);
  if (stream.mean_bytes) {
    text += fmt::format(
        "\ndeltas  {}, with {} changed, of a model of {}", format_bytes(*stream.mean_bytes),
        format_share(stream.changed_share.value_or(0)), format_bytes(stream.dense_bytes));
  }
  return text + (store_bytes ? "\nstore   " + format_bytes(*store_bytes) : "");
}

std::string servers_text(const Health& health) {
  constexpr std::string_view kRow = "\n{:<{}}  {:>7}  {:>4}  {:>8}  {:<8}  {:>8}  {:>8}  {:>8}  {}";
  std::size_t width = 0;
  for (const WorkerHealth& worker : health.workers)
    width = std::max(width, printable(worker.state.name).size());
  std::string text = fmt::format(kRow, "server", width, "version", "lag", "verified", "update",
                                 "fetch", "verify", "pause", "state");
  const auto number = [](std::optional<std::uint64_t> value) {
    return value ? std::to_string(*value) : "-";
  };
  for (const auto& [state, lag, lag_seconds, problem] : health.workers) {
    const std::string fine = state.is_paused ? "paused" : "ok";
    text += fmt::format(kRow, printable(state.name), width, number(state.version), number(lag),
                        seconds_or_dash(health.age_of(state.verified_time)),
                        state.kind.empty() ? "-" : printable(state.kind),
                        seconds_or_dash(state.fetch_seconds), seconds_or_dash(state.verify_seconds),
                        seconds_or_dash(state.pause_seconds), problem.empty() ? fine : problem);
    if (state.error.empty()) continue;
    text += fmt::format("\n  last error, {} ago: {}",
                        seconds_or_dash(health.age_of(state.error_time)), printable(state.error));
  }
  return text;
}

std::string status_text(const Health& health, std::optional<std::uint64_t> store_bytes) {
  std::string text = health.stream ? stream_text(*health.stream, store_bytes) : "newest  unknown";
  const char* verdict = health.stream ? "late: " : "unknown: ";
  text += "\ntrainer " + (health.problem.empty() ? "ok" : verdict + health.problem);
  return health.workers.empty() ? text : text + "\n" + servers_text(health);
}

void run_status(const StatusArguments& arguments, Console& console) {
  const std::shared_ptr<Store> store = open_named_store(arguments.store, arguments);
  Survey survey(arguments.servers, arguments.engine);
  HealthCheck check(store, std::optional<Seconds>(arguments.max_age));
  const std::optional<Seconds> timeout(arguments.timeout);
  const bool redraws = arguments.follow && !arguments.json && ::isatty(STDOUT_FILENO) == 1;
  std::optional<std::uint64_t> store_bytes;
  Seconds next_listing{0};
  const auto look = [&] {
    const Seconds time_for_store = timeout.value_or(kTimeForStore);
    const auto ask = [&] { return survey.ask(timeout.value_or(kTimeForServer)); };
    Health health = check.assess(ask, time_for_store, console.untimed());
    if (!health.stream && health.workers.empty() && scheme_of(store->name()).starts_with("http"))
      health.problem += " If that address is a worker's, name the store before it.";
    const Deadline deadline = console.untimed().within(time_for_store);
    if (health.stream && deadline.runtime().now() >= next_listing) {
      store_bytes = stored_bytes(*store, deadline);
      next_listing = deadline.runtime().now() + kListingInterval;
    }
    const char* clearing = redraws ? "\x1b[H\x1b[2J" : "";
    console.print(status_json(health, store_bytes), clearing + status_text(health, store_bytes));
    return health.problems();
  };
  if (arguments.follow) {
    return console.follow([&] {
      look();
      console.untimed().sleep(kRefreshInterval, "following");
    });
  }
  const std::vector<std::string> problems = look();
  if (problems.empty()) return;
  fail<std::runtime_error>("{}", fmt::join(problems, " Also, "));
}

}  // namespace

void add_status(Verbs& verbs) {
  const auto [verb, arguments] = verbs.add_for_store(
      "status", "Show how the trainer and the workers are. It fails unless all are well",
      run_status, false);
  add_path(verb, "SERVER", arguments.servers,
           "An engine that has the plug-in, a relay, or the --metrics address of follow or pull")
      ->type_name("URL");
  add_choice(verb, "--engine", {"vllm", "sglang"}, "What the engines run (default: vllm)",
             [&engine = arguments.engine](const std::string& name) { engine = name; });
  add_max_age(verb, arguments.max_age);
  verb.add_flag("--follow", arguments.follow, "Refresh every two seconds until stopped");
}

}  // namespace sparsesync::cli
