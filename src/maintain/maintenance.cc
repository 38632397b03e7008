#include "maintain/maintenance.h"

#include "base/fail.h"
#include "maintain/history_check.h"

namespace sparsesync {

void Maintenance::follow_commit(const Manifest& tip, const DigestedWeights* weights,
                                const UploadOptions& options, Outcome& outcome, GroupCall& call) {
  StreamReader& reader = client_.reader();
  const bool leads = call.ranks.leads();
  Index index;
  if (leads) index = write_index(reader.store(), tip.version, call.deadline);
  wants_anchor_ = call.ranks.any(leads && needs_anchor(tip, index, call.deadline));
  if (wants_anchor_ && weights != nullptr) {
    // A record that another history left must not keep this anchor out.
    const AnchorOptions how{.upload = options, .replaces_damaged = gap_.has_value()};
    outcome.anchor_bytes = call.ranks.broadcast(write_anchor(reader, tip, *weights, how, call));
    wants_anchor_ = false;
    if (const std::optional<std::string> gap = std::exchange(gap_, std::nullopt)) {
      outcome.warning =
          fmt::format("the resumed stream could not be rebuilt, so version {} got an anchor: {}",
                      tip.version, *gap);
    }
    if (leads) index = write_index(reader.store(), tip.version, call.deadline);
  }
  if (!keep_ || !leads) return;
  if (tip.kind == VersionKind::kAnchor || outcome.anchor_bytes != 0)
    known_anchors_[tip.version] = true;
  retain(tip, index, call.deadline);
}

bool Maintenance::needs_anchor(const Manifest& tip, const Index& index, const Deadline& deadline) {
  if (must_check_history_) gap_ = find_gap(client_.reader(), tip, index, deadline);
  must_check_history_ = false;
  if (tip.kind == VersionKind::kAnchor) gap_.reset();
  return gap_ || is_anchor_due(client_.reader(), tip, index, deadline);
}

// Collecting lists all the data, so it waits until there is something to remove.
void Maintenance::retain(const Manifest& tip, const Index& index, const Deadline& deadline) {
  StreamReader& reader = client_.reader();
  const std::uint64_t start = newest_start_to_keep(reader, tip, index, keep_.value(), deadline);
  if (!first_version_) first_version_ = tip.version;
  if (collected_up_to_ >= start) return;
  // An anchor that was checked since this publisher began is as good as one of its own.
  if (start >= first_version_ && !known_anchors_.contains(start)) {
    catch_damage([&] {
      const auto record = reader.anchor_record(*reader.manifest(start, deadline), deadline);
      if (record && record->was_read_back) known_anchors_[start] = true;
    });
  }
  collected_up_to_ = collect(client_, tip, *keep_, known_anchors_, deadline).oldest;
}

}  // namespace sparsesync
