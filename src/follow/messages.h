#pragma once

#include <optional>
#include <string>

#include "base/error_kind.h"
#include "follow/worker_state.h"

// What a follower and a rank say to each other, as JSON. Either may be of an earlier release, so
// fields are only ever added, and each side ignores those that it does not know.
namespace sparsesync {

inline constexpr const char* kUnverifiedLabel = "unverified";

struct WantedVersion {
  std::optional<std::uint64_t> version;  // Or else the newest.
  std::optional<std::string> digest;

  friend bool operator==(const WantedVersion&, const WantedVersion&) = default;
};

// With no field set, it only asks for the status.
struct RankRequest {
  std::optional<WantedVersion> wanted;  // To prepare, or to commit.
  bool commits = false;
  std::optional<bool> has_follower_pause;
  std::optional<bool> is_updating;
  bool prepares_again = false;  // Which verifies weights that hold the wanted version already.
  bool only_looks = false;      // It is no follower's, and leaves all as it is.
  // What only the follower knows, for those who look.
  std::optional<double> pause_seconds;
  std::optional<std::string> failure;
  std::optional<std::uint64_t> stride;
};

struct RankStatus {
  std::string holds;     // A digest, or empty.
  std::string prepared;  // The same.
  std::string error;
  ErrorKind error_kind = ErrorKind::kStore;
  std::string warning;
  std::uint64_t commits = 0;
  bool is_torn = false;       // A write failed part of the way.
  bool is_updating = false;   // The engine is between its own calls around a commit.
  bool has_replicas = false;  // Which give no status.
  bool lacks_memory = false;  // The engine must not run.
  // The ranks remember whose pause it is, since they outlive a follower. Absent if they cannot.
  std::optional<bool> has_follower_pause;
  std::optional<WorkerState> state;  // Absent for a rank that cannot verify its weights.
  double idle_verify_seconds = 0;    // Of the last preparation that found nothing to do.
};

WorkerState state_of(std::span<const RankStatus> ranks);

std::string to_text(const RankRequest& request);
std::string to_text(const RankStatus& status);
RankRequest parse_rank_request(const std::string& text);
RankStatus parse_rank_status(const std::string& text);

}  // namespace sparsesync
