#include "follow/follower.h"

#include <algorithm>
#include <set>

#include "base/error_kind.h"
#include "base/fail.h"
#include "base/secrets.h"
#include "base/transfers.h"
#include "stream/await.h"

namespace sparsesync {
namespace {

constexpr const char* kKeyVariable = "SPARSESYNC_SERVER_KEY";
constexpr Seconds kTimeForShortCall{30};
constexpr Seconds kTimeToLoad{600};

InFlight parse_in_flight(const std::string& name) {
  if (name == "keep") return InFlight::kKeep;
  if (name == "abort") return InFlight::kAbort;
  if (name == "wait") return InFlight::kWait;
  fail<std::invalid_argument>("in_flight must be keep, abort or wait, not {}", quote(name));
}

std::unique_ptr<EngineServer> open_server(const std::string& url, const FollowerOptions& options) {
  const char* given = ::secure_getenv(kKeyVariable);
  std::string key = checked_token(given != nullptr ? given : "", kKeyVariable);
  const InFlight in_flight = parse_in_flight(options.in_flight);
  if (options.engine == "sglang") {
    if (!options.mirror)
      fail<std::invalid_argument>("SGLang reloads a folder. Name a mirror (--mirror)");
    return open_sglang(url, std::move(key), in_flight, *options.mirror);
  }
  if (options.engine != "vllm") {
    fail<std::invalid_argument>("engine must be vllm or sglang, not {}", quote(options.engine));
  }
  if (options.mirror || options.mirroring.base) {
    fail<std::invalid_argument>(
        "vLLM reads the store itself, and takes no mirror or base. For SGLang, add --engine "
        "sglang");
  }
  return open_vllm(url, std::move(key), in_flight);
}

}  // namespace

Follower::Follower(std::shared_ptr<Store> store, const std::vector<std::string>& urls,
                   const FollowerOptions& options)
    : reader_(store) {
  if (urls.empty()) fail<std::invalid_argument>("there are no servers");
  std::set<std::string> seen;
  for (const std::string& url : urls) {
    std::unique_ptr<EngineServer> server = open_server(url, options);
    if (seen.insert(server->url()).second) members_.push_back({std::move(server)});
  }
  if (options.mirror) mirror_sync_.emplace(std::move(store), *options.mirror, options.mirroring);
}

FollowerReport Follower::sync(std::optional<std::uint64_t> version, const Deadline& deadline) {
  const CallLock lock(call_mutex_, deadline);
  std::vector<Member*> members;
  for (Member& member : members_) {
    member.failure = nullptr;
    member.pause.reset();
    members.push_back(&member);
  }
  for_each(members, check, deadline);
  FollowerReport report{await_manifest(reader_, version, deadline)};
  reader_.keep_only(report.manifest->version);
  std::erase_if(members, [&](const Member* member) {
    return member->failure ||
           (member->serves && member->serves->checksum == report.manifest->checksum);
  });
  HeldMirror held;
  if (mirror_sync_ && !members.empty())
    held = mirror_sync_->pull_exactly(report.manifest, deadline);
  for_each(
      members, [&](Member& member, const Deadline& own) { update(member, report.manifest, own); },
      deadline);
  last_ = report.manifest;
  throw_failures();
  for (const Member& member : members_) {
    if (member.pause) report.switched.push_back({member.server->url(), *member.pause});
  }
  return report;
}

void Follower::await_newer(const Deadline& deadline) {
  const CallLock lock(call_mutex_, deadline);
  if (!last_) return;
  if (mirror_sync_) {
    mirror_sync_->await_newer(last_, deadline);
  } else {
    await_version(reader_.store(), last_->version + 1, Seconds(1), deadline);
  }
}

void Follower::for_each(const std::vector<Member*>& members, const Action& action,
                        const Deadline& deadline) {
  std::exception_ptr interruption;
  try {
    Transfers lanes(static_cast<int>(members.size()), deadline);
    for (Member* member : members) {
      lanes.add([&action, member](const Deadline& own) {
        try {
          action(*member, own);
        } catch (...) {
          member->failure = std::current_exception();
        }
      });
    }
    lanes.wait(members.size(), deadline, "waiting for the servers");
  } catch (const TimeoutError&) {
    // The lanes have ended by now. A failure in this action or an earlier one names its server.
    if (std::ranges::none_of(members_, [](const Member& one) { return bool{one.failure}; }))
      interruption = std::current_exception();
  } catch (...) {
    interruption = std::current_exception();
  }
  is_ready_ = std::ranges::all_of(members_, [](const Member& member) {
    return member.serves && !member.is_paused && !member.is_silent;
  });
  if (interruption) std::rethrow_exception(interruption);
}

void Follower::check(Member& member, const Deadline& deadline) {
  member.is_silent = true;
  if (member.is_paused && member.server->may_serve()) resume(member, deadline);
  // Asked in any case, so that a silent server leaves the others time for their update.
  const Deadline soon = deadline.afterwards(std::min(deadline.remaining() / 2, kTimeForShortCall))
                            .stopped_by(deadline.stop_token());
  if (!member.server->still_has(member.serves ? *member.serves : Manifest(), soon))
    member.serves.reset();
  member.is_silent = false;
}

void Follower::update(Member& member, const ManifestPtr& version, const Deadline& deadline) {
  EngineServer& server = *member.server;
  server.prepare(*version, deadline);
  deadline.check("preparing");
  // From here on nothing interrupts it, or a stopped follower would leave the server paused.
  const Deadline pausing =
      deadline.afterwards(std::max(deadline.for_waiting().remaining(), Seconds(1)));
  const Seconds start = deadline.runtime().now();
  member.is_paused = true;
  try {
    server.pause(pausing);
    server.load(*version, deadline.afterwards(std::max(pausing.remaining(), kTimeToLoad)));
  } catch (...) {
    if (!server.may_serve()) member.serves.reset();
    try {
      if (server.may_serve()) resume(member, deadline);
    } catch (const Error&) {
      // The first failure is the one to report, and the next sync resumes it.
    }
    throw;
  }
  member.serves = version;
  resume(member, deadline);
  member.pause = deadline.runtime().now() - start;
}

void Follower::resume(Member& member, const Deadline& deadline) {
  member.server->resume(deadline.afterwards(kTimeForShortCall));
  member.is_paused = false;
}

// One message for all, and of a kind that ends a follower if trying again cannot help.
void Follower::throw_failures() const {
  std::string message;
  std::set<std::optional<ErrorKind>> kinds;
  for (const Member& member : members_) {
    try {
      if (member.failure) std::rethrow_exception(member.failure);
    } catch (const Error& error) {
      message += fmt::format("{}server {}: {}{}", message.empty() ? "" : " Also, ",
                             quote(member.server->url()), error.what(),
                             !member.is_paused || member.server->may_serve()
                                 ? ""
                                 : " It may hold a mix of versions, and stays paused until a sync "
                                   "succeeds.");
      kinds.insert(kind_of(error));
    }
  }
  for (const ErrorKind kind :
       {ErrorKind::kMismatch, ErrorKind::kUnsupported, ErrorKind::kTimeout}) {
    if (kinds.contains(kind)) std::rethrow_exception(make_error(kind, message));
  }
  if (!kinds.empty()) throw StoreError(message);
}

}  // namespace sparsesync
