#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct AnchorArguments : StoreArguments {
  std::optional<std::uint64_t> version;
};

void run_anchor(const AnchorArguments& arguments, Console& console) {
  const auto [version, bytes] = open_stream(arguments).anchor(arguments.version, console.call());
  console.print({{"version", version}, {"added", bytes != 0}, {"bytes", bytes}},
                bytes == 0
                    ? fmt::format("version {} has a sound anchor already", version)
                    : fmt::format("version {}: anchor added, {}", version, format_bytes(bytes)));
}

}  // namespace

void add_anchor(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("anchor", "Add a full copy of a version, for late joiners", run_anchor);
  add_number(verb, "--version", arguments.version, "The default is the newest", 0);
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
