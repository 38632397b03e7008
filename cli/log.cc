#include <fmt/chrono.h>

#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct LogArguments : StoreArguments {
  std::optional<std::uint64_t> last;
};

std::string format_time(std::optional<double> time) {
  constexpr double kYear10000 = 253402300800;
  if (!time || *time >= kYear10000) return "-";
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(static_cast<std::time_t>(*time)));
}

void run_log(const LogArguments& arguments, Console& console) {
  const std::vector<VersionRecord> records =
      open_stream(arguments).versions(arguments.last, console.call());
  constexpr std::string_view kRow = "{:>7}  {:<12} {:>11} {:>9}  {:<32}  {:<20}  {}";
  std::string text =
      fmt::format(kRow, "version", "stored as", "changed", "size", "digest", "time", "metadata");
  Json versions = Json::array();
  for (const auto& [manifest, is_retained, has_side_anchor, spans] : records) {
    const std::uint64_t version = manifest->version;
    const bool is_anchor = manifest->kind == VersionKind::kAnchor;
    Json span_rows = Json::array();
    std::string span_lines;
    for (const DataRef& span : spans) {
      span_rows.push_back({{"from", span.from.value()}, {"bytes", span.bytes}});
      span_lines +=
          fmt::format("\n{:>7}  {:<24} {:>9}", "", fmt::format("span from {}", span.from.value()),
                      format_bytes(span.bytes));
    }
    versions.push_back({{"version", version},
                        {"digest", manifest->digest},
                        {"kind", kind_name(manifest->kind)},
                        {"retained", is_retained},
                        {"anchor", has_side_anchor || (is_retained && is_anchor)},
                        {"spans", std::move(span_rows)},
                        {"changed", manifest->changed},
                        {"bytes", manifest->data.bytes},
                        {"epoch", manifest->epoch},
                        {"time", or_null(manifest->time)},
                        {"metadata", Json::parse(manifest->metadata)}});
    const std::string stored =
        fmt::format("{}{}", is_retained ? kind_name(manifest->kind) : "removed",
                    has_side_anchor ? "+anchor" : "");
    text += "\n" + fmt::format(kRow, version, stored, manifest->changed,
                               format_bytes(manifest->data.bytes), manifest->digest,
                               format_time(manifest->time), printable(manifest->metadata));
    text += span_lines;
  }
  const std::uint64_t asked =
      std::min(records.back().manifest->version + 1, arguments.last.value_or(UINT64_MAX));
  if (const std::uint64_t lost = asked - records.size(); lost > 0) {
    console.warn(fmt::format(
        "manifests that are lost or damaged, and left out: {}. 'sparsesync verify' names them.",
        lost));
  }
  console.print({{"newest", records.back().manifest->version}, {"versions", std::move(versions)}},
                text);
}

}  // namespace

void add_log(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("log", "List a stream's versions", run_log, false);
  add_number(verb, "--last", arguments.last, "Only the newest N", 1);
}

}  // namespace sparsesync::cli
