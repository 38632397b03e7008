#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct GcArguments : StoreArguments {
  std::uint64_t keep = 0;
};

void run_gc(const GcArguments& arguments, Console& console) {
  const Collected collected = open_stream(arguments).gc(arguments.keep, console.call());
  std::string text =
      fmt::format("removed {} objects, {}", collected.objects, format_bytes(collected.bytes));
  if (collected.anchor_bytes != 0) {
    text += fmt::format(", after adding an anchor of {} at version {}",
                        format_bytes(collected.anchor_bytes), collected.oldest);
  }
  console.print({{"removed_objects", collected.objects},
                 {"removed_bytes", collected.bytes},
                 {"anchor_bytes", collected.anchor_bytes}},
                text);
}

}  // namespace

void add_gc(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("gc", "Remove all but the newest versions", run_gc);
  add_number(verb, "--keep", arguments.keep, "How many versions to keep", 1)->required();
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
