#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

void run_verify(const StoreArguments& arguments, Console& console) {
  const AuditFindings audit = open_stream(arguments).verify(console.call());
  std::string text = fmt::format("versions {} to {}: {} rebuilt and verified, anchors: {}",
                                 audit.oldest, audit.newest, audit.rebuilt, audit.anchors);
  if (audit.spans != 0) text += fmt::format(", spans: {}", audit.spans);
  if (audit.checksummed != 0) {
    text += fmt::format("\n{} had nothing to be rebuilt from, and passed their checksums only{}",
                        audit.checksummed, arguments.base ? "" : " (see --base)");
  }
  for (const std::string& problem : audit.problems) text += "\n" + problem;
  console.print({{"ok", audit.problems.empty()},
                 {"oldest", audit.oldest},
                 {"newest", audit.newest},
                 {"rebuilt", audit.rebuilt},
                 {"checksummed", audit.checksummed},
                 {"anchors", audit.anchors},
                 {"spans", audit.spans},
                 {"problems", audit.problems}},
                text);
  audit.require_sound();
}

}  // namespace

void add_verify(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("verify", "Rebuild and check every retained version", run_verify);
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
