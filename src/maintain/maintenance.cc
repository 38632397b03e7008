#include "maintain/maintenance.h"

namespace sparsesync {

void Maintenance::follow_commit(const Manifest& tip, const DigestedWeights* weights,
                                const UploadOptions& options, std::uint64_t& anchor_bytes,
                                GroupCall& call) {
  StreamReader& reader = client_.reader();
  const bool leads = call.ranks.leads();
  const auto update_index = [&] { return write_index(reader.store(), tip.version, call.deadline); };
  wants_anchor_ =
      call.ranks.any(leads && is_anchor_due(reader, tip, update_index(), call.deadline));
  if (wants_anchor_ && weights != nullptr) {
    anchor_bytes = call.ranks.broadcast(write_anchor(reader, tip, *weights, {options}, call));
    wants_anchor_ = false;
    if (leads) update_index();
  }
  if (!keep_ || !leads) return;
  if (tip.kind == VersionKind::kAnchor || anchor_bytes != 0) known_anchors_[tip.version] = true;
  collect(client_, tip, *keep_, known_anchors_, call.deadline);
}

}  // namespace sparsesync
