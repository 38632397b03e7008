#pragma once

#include <span>

#include "base/json.h"
#include "sparsesync/subscriber.h"

namespace sparsesync {

inline constexpr const char* kCannotVerify = "cannot verify its weights";

// What an operator is told of an engine, of one of its ranks, of a mirror or of a relay. Times are
// in seconds since 1970.
struct WorkerState {
  std::string name;
  bool is_answering = true;
  bool is_paused = false;
  std::optional<std::uint64_t> version;  // Absent unless the weights are verified to be one.
  std::string digest;
  std::uint64_t stride = 1;  // It wants the multiples of this. With zero, it stays at its version.
  std::optional<double> verified_time;
  std::string problem;  // One that lasts, such as kCannotVerify. It follows its name in a sentence.

  // Of the last update.
  std::string kind;
  std::optional<double> fetch_seconds;
  std::optional<double> verify_seconds;
  std::optional<double> pause_seconds;

  std::string error;  // The last one, which may be over.
  std::optional<double> error_time;

  std::uint64_t updates = 0;
  std::uint64_t repairs = 0;
  std::uint64_t errors = 0;
  std::uint64_t bytes = 0;

  void note_verified(double time = system_runtime()->wall_time().count());
  void note_update(const UpdateInfo& update);
  void note_error(std::string_view message);
  void take_error_if_later(const WorkerState& other);
};

// What a repair is reported as.
std::string describe_repair(const UpdateInfo& update);
// The ranks of one server, as one worker.
WorkerState combine_ranks(std::span<const WorkerState> ranks);

// Either side may be of an earlier release, so any field may be absent.
void to_json(Json& fields, const WorkerState& state);
void from_json(const Json& fields, WorkerState& state);

// How long idle weights go unverified, given what verifying them took. Without a choice, that takes
// at most a twentieth of the time. A choice of zero means for ever.
Seconds time_between_verifications(std::optional<Seconds> chosen, Seconds cost);

}  // namespace sparsesync
