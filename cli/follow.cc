#include <fstream>

#include "base/fail.h"
#include "base/folder.h"
#include "base/number.h"
#include "base/raw.h"
#include "base/secrets.h"
#include "fleet/fleet.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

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

void announce_switches(const FleetReport& report, Console& console) {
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

}  // namespace

void run_follow(const Arguments& arguments, Console& console) {
  Fleet fleet(open_named_store(arguments.store, arguments), arguments.paths,
              {arguments.engine,
               arguments.in_flight,
               arguments.mirror,
               {.base = arguments.base, .threads = arguments.threads}});
  ReadyFile ready(arguments.ready_file);
  console.follow([&] {
    try {
      const FleetReport report = fleet.sync(std::nullopt, Deadline(console.call()));
      ready.show(report.manifest->version);
      announce_switches(report, console);
    } catch (const Error&) {
      if (!fleet.is_ready()) ready.withdraw();
      throw;
    }
    CallOptions untimed = console.call();
    untimed.timeout.reset();
    fleet.await_newer(Deadline(untimed));
  });
}

}  // namespace sparsesync::cli
