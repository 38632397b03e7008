#include "maintain/history_check.h"

#include <algorithm>

#include "base/error_kind.h"
#include "base/fail.h"
#include "stream/objects.h"

namespace sparsesync {

std::optional<std::string> find_gap(StreamReader& reader, const Manifest& tip, const Index& index,
                                    const Deadline& deadline) {
  if (tip.kind != VersionKind::kDelta) return std::nullopt;
  std::map<Attempt, std::uint64_t> stored_bytes;
  for (const ObjectInfo& object : reader.store().list(keys::kData, deadline.for_waiting())) {
    const std::optional<Attempt> attempt = keys::attempt_of(object.key);
    if (attempt && object.key != keys::cuts(*attempt)) stored_bytes[*attempt] += object.bytes;
  }
  const auto is_whole = [&](const DataRef& data) {
    return stored_bytes[data.attempt] >= data.bytes;
  };
  const auto has_whole_anchor = [&](const Manifest& manifest) {
    bool is_usable = false;
    catch_damage([&] {
      const std::optional<DataRef> side = reader.side_anchor(manifest, deadline);
      is_usable = side && is_whole(*side) && reader.table(manifest, *side, deadline);
    });
    return is_usable;
  };

  const auto after = std::ranges::upper_bound(index.anchors, tip.version);
  const std::uint64_t likely =
      after == index.anchors.begin() ? tip.root : std::max(after[-1], tip.root);
  reader.read_ahead(likely, tip.version, {.tables = false}, deadline);
  const std::exception_ptr gap = catch_damage([&] {
    for (ManifestPtr at = reader.manifest(tip.version, deadline);;) {
      if (std::ranges::binary_search(index.anchors, at->version) && has_whole_anchor(*at)) return;
      if (!is_whole(at->data))
        fail<NotFoundError>("version {} lacks some of its objects.", at->version);
      if (at->kind != VersionKind::kDelta) return;
      const ManifestPtr before = reader.manifest(at->version - 1, deadline);
      if (at->parent != before->checksum) {
        fail<CorruptError>("versions {} and {} are of different histories.", before->version,
                           at->version);
      }
      at = before;
    }
  });
  return gap ? std::optional(message_of(gap)) : std::nullopt;
}

}  // namespace sparsesync
