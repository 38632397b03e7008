#include "follow/worker_state.h"

#include "base/fail.h"
#include "delta/update_kind.h"

namespace sparsesync {
namespace {

template <typename State, typename Visit>
void for_each_field(State& state, Visit visit) {
  visit("name", state.name);
  visit("is_answering", state.is_answering);
  visit("is_paused", state.is_paused);
  visit("version", state.version);
  visit("digest", state.digest);
  visit("stride", state.stride);
  visit("verified_time", state.verified_time);
  visit("problem", state.problem);
  visit("kind", state.kind);
  visit("fetch_seconds", state.fetch_seconds);
  visit("verify_seconds", state.verify_seconds);
  visit("pause_seconds", state.pause_seconds);
  visit("error", state.error);
  visit("error_time", state.error_time);
  visit("updates", state.updates);
  visit("repairs", state.repairs);
  visit("errors", state.errors);
  visit("bytes", state.bytes);
}

}  // namespace

void WorkerState::note_verified(double time) {
  verified_time = time;
  problem.clear();
}

void WorkerState::note_update(const UpdateInfo& update) {
  version = update.version;
  digest = update.digest;
  kind = name_of(update.kind);
  fetch_seconds = update.fetch_seconds;
  verify_seconds = update.verify_seconds;
  pause_seconds = update.commit_seconds;
  bytes += update.bytes;
  ++updates;
  note_verified();
  if (update.kind != UpdateKind::kRepair) return;
  ++repairs;
  error = describe_repair(update);
  error_time = verified_time;
}

void WorkerState::note_error(std::string_view message) {
  error = message;
  error_time = system_runtime()->wall_time().count();
  ++errors;
}

void WorkerState::take_error_if_later(const WorkerState& other) {
  if (other.error_time <= error_time) return;
  error = other.error;
  error_time = other.error_time;
}

std::string describe_repair(const UpdateInfo& update) {
  if (update.repaired_tensors.empty())
    return fmt::format(
        "the weights were no longer a verified version. They were repaired to version {}.",
        update.version);
  return fmt::format("something had overwritten {}. It was repaired to version {}.",
                     quote_some(update.repaired_tensors), update.version);
}

WorkerState combine_ranks(std::span<const WorkerState> ranks) {
  if (ranks.empty()) return {};
  WorkerState all = ranks.front();
  for (const WorkerState& rank : ranks.subspan(1)) {
    if (rank.version != all.version || rank.digest != all.digest) all.version.reset();
    if (rank.kind == name_of(UpdateKind::kRepair)) all.kind = rank.kind;
    all.verified_time = std::min(all.verified_time, rank.verified_time);
    if (all.problem.empty()) all.problem = rank.problem;
    all.fetch_seconds = std::max(all.fetch_seconds, rank.fetch_seconds);
    all.verify_seconds = std::max(all.verify_seconds, rank.verify_seconds);
    all.pause_seconds = std::max(all.pause_seconds, rank.pause_seconds);
    all.take_error_if_later(rank);
    all.updates = std::max(all.updates, rank.updates);
    all.repairs += rank.repairs;
    all.errors += rank.errors;
    all.bytes += rank.bytes;
  }
  return all;
}

void to_json(Json& fields, const WorkerState& state) {
  fields = Json::object();
  for_each_field(state, [&](const char* key, const auto& value) { fields[key] = or_null(value); });
}

void from_json(const Json& fields, WorkerState& state) {
  for_each_field(state, [&](const char* key, auto& value) { read_if_present(fields, key, value); });
}

Seconds time_between_verifications(std::optional<Seconds> chosen, Seconds cost) {
  if (chosen == Seconds(0)) return Seconds::max();
  return chosen.value_or(std::max(Seconds(5), 20 * cost));
}

}  // namespace sparsesync
