#include <fstream>

#include "base/fail.h"
#include "base/folder.h"
#include "base/number.h"
#include "base/raw.h"
#include "base/secrets.h"
#include "follow/follower.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct FollowArguments : StoreArguments {
  std::vector<std::string> servers;
  std::string engine = "vllm";
  std::optional<std::string> mirror;
  std::string in_flight = "keep";
  std::optional<std::string> ready_file;
};

// Exists only while the servers are ready, and holds the last version that all of them took.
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

void announce_switches(const FollowerReport& report, Console& console) {
  for (const Switched& server : report.switched) {
    const std::string url = hide_secrets(server.url);
    console.print({{"server", url},
                   {"version", report.manifest->version},
                   {"digest", report.manifest->digest},
                   {"pause_seconds", server.pause.count()}},
                  fmt::format("version {}: {} paused for {:.0f} ms", report.manifest->version,
                              printable(url), 1000 * server.pause.count()));
  }
}

void run_follow(const FollowArguments& arguments, Console& console) {
  Follower follower(open_named_store(arguments.store, arguments), arguments.servers,
                    {arguments.engine,
                     arguments.in_flight,
                     arguments.mirror,
                     {.base = arguments.base, .threads = arguments.threads}});
  ReadyFile ready(arguments.ready_file);
  console.follow([&] {
    try {
      const FollowerReport report = follower.sync(std::nullopt, Deadline(console.call()));
      ready.show(report.manifest->version);
      announce_switches(report, console);
    } catch (const Error&) {
      if (!follower.is_ready()) ready.withdraw();
      throw;
    }
    follower.await_newer(console.untimed());
  });
}

}  // namespace

void add_follow(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("follow", "Keep running vLLM or SGLang servers up to date", run_follow);
  add_path(verb, "SERVER", arguments.servers,
           "Such as http://127.0.0.1:8000. An API key goes in SPARSESYNC_SERVER_KEY")
      ->required()
      ->type_name("URL");
  add_choice(verb, "--engine", {"vllm", "sglang"},
             "vLLM needs the plug-in, and SGLang a mirror (default: vllm)",
             [&engine = arguments.engine](const std::string& name) { engine = name; });
  add_path(verb, "--mirror", arguments.mirror,
           "The folder to patch in place for SGLang, which must see it at the same path");
  add_choice(verb, "--in-flight", {"keep", "abort", "wait"},
             "What a pause does with running requests. Kept ones go on with the new weights "
             "(default: keep)",
             [&in_flight = arguments.in_flight](const std::string& name) { in_flight = name; });
  add_path(verb, "--ready-file", arguments.ready_file,
           "Exists only while every server serves a version of the stream");
}

}  // namespace sparsesync::cli
