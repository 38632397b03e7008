#include "base/fail.h"
#include "delta/update_kind.h"
#include "hook.h"
#include "http/url.h"
#include "mirror/mirror_sync.h"
#include "mirror/version_sequence.h"
#include "monitoring.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct PullArguments : StoreArguments {
  std::string folder;
  std::optional<std::uint64_t> version;
  std::optional<std::uint64_t> every;
  bool follow = false;
  std::optional<std::string> exec;
  MonitoringArguments monitoring;
};

void tell_of_wait(const std::shared_ptr<Store>& store, std::uint64_t version, Console& console) {
  try {
    const ManifestPtr head = StreamAdmin(store).newest(console.call());
    if (head && head->version >= version) return;
    console.warn(fmt::format(
        "waiting for version {}. {}", version,
        head ? fmt::format("The newest is {}.", head->version) : "There is no stream yet."));
  } catch (const TimeoutError&) {
    throw;
  } catch (const Error&) {
    return;  // The pull tries again, and reports it.
  }
}

class Puller {
 public:
  Puller(const PullArguments& arguments, Console& console)
      : arguments_(arguments),
        console_(console),
        store_(open_named_store(arguments.store, arguments)),
        sync_(store_, arguments.folder, {.base = arguments.base, .threads = arguments.threads}),
        state_{.name = fs::absolute(arguments.folder), .stride = arguments.every.value_or(1)} {
    if (!arguments.every) return;
    // A run without the command must not count as having run it.
    const char* purpose = arguments.exec ? "exec" : "pull";
    sequence_.emplace(store_, arguments.folder, purpose, *arguments.every, arguments.version);
  }

  void pull_once() {
    if (sequence_) {
      while (pull_next_in_sequence()) {
      }
      if (!handled_) console_.warn("there is no new version to pull.");
      return;
    }
    const Deadline deadline(console_.call());
    if (arguments_.version) tell_of_wait(store_, *arguments_.version, console_);
    handle(sync_.pull(arguments_.version, deadline));
  }

  void follow() {
    const auto workers = [this] {
      const std::lock_guard lock(state_mutex_);
      return std::vector{state_};
    };
    const auto metrics = serve_metrics(arguments_.monitoring, store_, workers, console_);
    console_.follow([&] {
      try {
        take_step();
      } catch (const Error& error) {
        const std::lock_guard lock(state_mutex_);
        state_.note_error(error.what());
        throw;
      }
    });
  }

 private:
  void take_step() {
    if (sequence_) {
      if (!pull_next_in_sequence()) sequence_->await_change(console_.untimed());
    } else if (needs_repair() || sync_.await_newer(handled_, console_.untimed())) {
      handle(sync_.pull(std::nullopt, Deadline(console_.call())));
    }
  }

  bool pull_next_in_sequence() {
    const Deadline deadline(console_.call());
    const ManifestPtr next = sequence_.value().next(deadline);
    if (!next && !handled_) show_recorded_version();
    if (!next) return false;
    handle(sync_.pull(next->version, deadline));
    sequence_.value().note_handled(*handled_);
    return true;
  }

  // It looks only when that is due.
  bool needs_repair() {
    using enum MirrorSync::Condition;
    const Deadline deadline = console_.untimed();
    const Seconds start = deadline.runtime().now();
    const std::optional<Seconds> chosen(arguments_.monitoring.verify_every);
    if (!handled_ || start - verified_at_ < time_between_verifications(chosen, verify_cost_))
      return false;
    const MirrorSync::Condition condition = inspect(deadline);
    if (condition == kIntact || condition == kMovedByOthers) show_recorded_version();
    const std::lock_guard lock(state_mutex_);
    if (condition == kDamaged) state_.version.reset();
    if (condition == kIntact) {
      verified_at_ = deadline.runtime().now();
      verify_cost_ = verified_at_ - start;
      state_.note_verified();
    }
    return condition == kDamaged;
  }

  MirrorSync::Condition inspect(const Deadline& deadline) {
    try {
      return sync_.inspect(*handled_, deadline);
    } catch (const Error&) {
      const std::lock_guard lock(state_mutex_);
      state_.problem = kCannotVerify;
      throw;
    }
  }

  void show_recorded_version() {
    const std::optional<Claim> claim = MirrorFolder::recorded_claim(arguments_.folder);
    const std::lock_guard lock(state_mutex_);
    state_.version = claim ? std::optional(claim->version) : std::nullopt;
    state_.digest = claim ? claim->digest : "";
  }

  void handle(const HeldMirror& held) {
    const UpdateInfo& info = held.info;
    announce(held);
    sync_.accept_side_files();
    const Seconds start = system_runtime()->now();
    if (arguments_.exec) {
      run_hook(*arguments_.exec,
               {{"SPARSESYNC_DIR", fs::absolute(arguments_.folder)},
                {"SPARSESYNC_VERSION", std::to_string(info.version)},
                {"SPARSESYNC_DIGEST", info.digest},
                {"SPARSESYNC_METADATA", info.metadata}},
               MirrorFolder::open_lock(arguments_.folder), console_.prints_json());
      // Or a command that edits a side file would be run again and again.
      sync_.accept_side_files();
    }
    handled_ = held.manifest;
    verified_at_ = system_runtime()->now();
    const std::lock_guard lock(state_mutex_);
    state_.note_update(info);
    if (!held.restored_files.empty() && !held.has_repaired_weights())
      state_.note_error(info.warning);
    state_.pause_seconds = info.commit_seconds + (verified_at_ - start).count();
  }

  void announce(const Pulled& pulled) {
    const UpdateInfo& info = pulled.info;
    if (!info.warning.empty()) console_.warn(info.warning);
    if (pulled.has_repaired_weights()) console_.warn("in the mirror, " + describe_repair(info));
    console_.print(
        {{"version", info.version},
         {"digest", info.digest},
         {"metadata", Json::parse(info.metadata)},
         {"updated", pulled.has_written},
         {"bytes", info.bytes},
         {"kind", pulled.has_written ? Json(name_of(info.kind)) : Json()},
         {"fetch_seconds", info.fetch_seconds},
         {"verify_seconds", info.verify_seconds},
         {"commit_seconds", info.commit_seconds}},
        fmt::format("version {}: {}, {} downloaded", info.version,
                    pulled.has_written ? "pulled and verified" : "already there, verified",
                    format_bytes(info.bytes)));
  }

  const PullArguments& arguments_;
  Console& console_;
  const std::shared_ptr<Store> store_;
  MirrorSync sync_;
  std::optional<VersionSequence> sequence_;
  ManifestPtr handled_;
  Seconds verified_at_{0};
  Seconds verify_cost_{0};
  std::mutex state_mutex_;
  WorkerState state_;
};

void run_pull(const PullArguments& arguments, Console& console) {
  if (!scheme_of(arguments.folder).empty()) {
    fail<std::invalid_argument>("DIR must be a folder, not {}. Name the store first",
                                quote(arguments.folder));
  }
  if (arguments.follow && arguments.version && !arguments.every)
    fail<std::invalid_argument>("--version excludes --follow, unless it is where --every begins");
  Puller puller(arguments, console);
  arguments.follow ? puller.follow() : puller.pull_once();
}

}  // namespace

void add_pull(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("pull", "Keep a checkpoint folder at a version", run_pull);
  add_path(verb, "DIR", arguments.folder, "The mirror, which is patched in place")->required();
  add_number(verb, "--version", arguments.version, "Wait for this version, or go back to it", 0);
  CLI::Option* follow = verb.add_flag("--follow", arguments.follow, "Keep pulling until stopped");
  add_number(verb, "--every", arguments.every,
             "Pull each version that is a multiple of N in turn, and miss none. --version says "
             "where to begin",
             1, kLastVersion);
  verb.add_option("--exec", arguments.exec,
                  "Run this in the shell after each verified version, holding DIR still. It gets "
                  "SPARSESYNC_DIR, SPARSESYNC_VERSION, SPARSESYNC_DIGEST and SPARSESYNC_METADATA")
      ->type_name("CMD");
  add_monitoring(verb, arguments.monitoring, follow);
  verb.get_option("--verify-every")->excludes("--every");
}

}  // namespace sparsesync::cli
