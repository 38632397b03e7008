#include "base/fail.h"
#include "stream/reader.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_log(const Arguments& arguments, Console& console) {
  const Deadline deadline(console.call());
  StreamReader reader(open_named_store(arguments.store, arguments));
  const ManifestPtr head = reader.require_head(deadline);
  constexpr std::string_view kRow = "{:>7}  {:<12} {:>11} {:>9}  {:<32}  {}";
  std::string text =
      fmt::format(kRow, "version", "stored as", "changed", "size", "digest", "metadata");
  Json versions = Json::array();
  for (std::uint64_t version = 0; version <= head->version; ++version) {
    const ManifestPtr manifest = reader.manifest(version, deadline);
    const bool is_retained = reader.is_retained(*manifest, deadline);
    const bool has_side_anchor = is_retained && reader.side_anchor(*manifest, deadline);
    const bool is_anchor = manifest->kind == VersionKind::kAnchor;
    versions.push_back({{"version", version},
                        {"digest", manifest->digest},
                        {"kind", kind_name(manifest->kind)},
                        {"retained", is_retained},
                        {"anchor", has_side_anchor || (is_retained && is_anchor)},
                        {"changed", manifest->changed},
                        {"bytes", manifest->payload.bytes},
                        {"epoch", manifest->epoch},
                        {"metadata", Json::parse(manifest->metadata)}});
    const std::string stored =
        fmt::format("{}{}", is_retained ? kind_name(manifest->kind) : "removed",
                    has_side_anchor ? "+anchor" : "");
    text += "\n" + fmt::format(kRow, version, stored, manifest->changed,
                               format_bytes(manifest->payload.bytes), manifest->digest,
                               printable(manifest->metadata));
    reader.keep_only(head->version);
  }
  console.print({{"newest", head->version}, {"versions", std::move(versions)}}, text);
}

}  // namespace sparsesync::cli
