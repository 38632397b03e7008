#include <fstream>

#include "base/fail.h"
#include "base/folder.h"
#include "base/number.h"
#include "base/raw.h"
#include "base/secrets.h"
#include "follow/servers.h"
#include "monitoring.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct FollowArguments : StoreArguments {
  std::vector<std::string> servers;
  std::string engine = "vllm";
  std::optional<std::string> mirror;
  std::string in_flight = "keep";
  std::optional<std::string> ready_file;
  std::optional<std::uint64_t> version;
  std::optional<std::uint64_t> max_paused;
  MonitoringArguments monitoring;
};

// Exists only while the servers are ready, and holds the oldest version that one of them serves.
class ReadyFile {
 public:
  explicit ReadyFile(std::optional<fs::path> path) : path_(std::move(path)) {
    if (path_ && !is_folder(folder_of(*path_))) {
      fail<NotFoundError>("there is no folder for the ready file {}.", quote_path(*path_));
    }
    if (path_ && is_present(*path_) && !holds_a_number(*path_)) {
      fail<ConflictError>("{} is not a ready file. Name a new file.", quote_path(*path_));
    }
    withdraw();
  }
  ~ReadyFile() {
    std::error_code ignored;
    if (path_) fs::remove(*path_, ignored);
  }
  ReadyFile(const ReadyFile&) = delete;
  ReadyFile& operator=(const ReadyFile&) = delete;

  void show(std::uint64_t version) {
    if (!path_ || shown_ == version) return;
    replace_file(*path_, bytes_of(fmt::format("{}\n", version)), folder_of(*path_));
    shown_ = version;
  }
  void withdraw() {
    if (path_) remove_file(*path_);
    shown_.reset();
  }

 private:
  static bool holds_a_number(const fs::path& path) {
    if (!fs::is_regular_file(path)) return false;
    std::string word;
    std::ifstream file(path);
    return !(file >> word) || (parse_number(word) && !(file >> word));
  }

  std::optional<fs::path> path_;
  std::optional<std::uint64_t> shown_;
};

void announce_switch(const std::string& server, const Switched& switched, Console& console) {
  const std::string url = hide_secrets(server);
  const double seconds = switched.pause.count();
  console.print(
      {{"server", url},
       {"version", switched.version->version},
       {"digest", switched.version->digest},
       {"pause_seconds", seconds},
       {"resumed", !switched.was_stopped}},
      fmt::format("version {}: {} {} {:.0f} ms", switched.version->version, printable(url),
                  switched.was_stopped ? "stays paused as it was found, after" : "paused for",
                  1000 * seconds));
}

void run_follow(const FollowArguments& arguments, Console& console) {
  const std::shared_ptr<Store> store = open_named_store(arguments.store, arguments);
  const EngineOptions options{arguments.engine,
                              arguments.in_flight,
                              arguments.mirror,
                              {.base = arguments.base, .threads = arguments.threads}};
  const std::size_t count = arguments.servers.size();
  Fleet fleet(
      store, open_servers(store, arguments.servers, options),
      {static_cast<int>(std::min<std::uint64_t>(arguments.max_paused.value_or(count), count))});
  ReadyFile ready(arguments.ready_file);
  const FleetListener listener{[&](std::string_view message) { console.warn(message); },
                               [&](const std::string& server, const Switched& one) {
                                 announce_switch(server, one, console);
                               },
                               [&](std::optional<std::uint64_t> version) {
                                 version ? ready.show(*version) : ready.withdraw();
                               }};
  const auto workers = [&] { return fleet.workers(); };
  const auto metrics = serve_metrics(arguments.monitoring, store, workers, console);
  const FollowOptions how{arguments.version, console.call().timeout,
                          std::optional<Seconds>(arguments.monitoring.verify_every)};
  console.follow([&] { fleet.follow(how, console.untimed(), listener); });
}

}  // namespace

void add_follow(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("follow", "Keep running vLLM or SGLang servers up to date", run_follow);
  add_path(verb, "SERVER", arguments.servers,
           "Such as http://127.0.0.1:8000. An API key goes in SPARSESYNC_SERVER_KEY, and SGLang's "
           "admin key in SPARSESYNC_ADMIN_KEY")
      ->required()
      ->type_name("URL");
  add_choice(verb, "--engine", {"vllm", "sglang"}, "What the servers run (default: vllm)",
             [&engine = arguments.engine](const std::string& name) { engine = name; });
  add_path(
      verb, "--mirror", arguments.mirror,
      "The folder for an SGLang without the plug-in to reload. It must see it at the same path");
  add_number(verb, "--version", arguments.version,
             "Keep the servers at this version, and not at the newest", 0);
  add_number(verb, "--max-paused", arguments.max_paused,
             "Pause at most this many servers at once (default: all)", 1);
  add_choice(verb, "--in-flight", {"keep", "abort", "wait"},
             "What a pause does with running requests. Kept ones go on with the new weights "
             "(default: keep)",
             [&in_flight = arguments.in_flight](const std::string& name) { in_flight = name; });
  add_path(verb, "--ready-file", arguments.ready_file,
           "Exists only while every server serves a version of the stream");
  add_monitoring(verb, arguments.monitoring);
}

}  // namespace sparsesync::cli
