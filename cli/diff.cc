#include "base/fail.h"
#include "checkpoint/file_delta.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct DiffArguments : CommonArguments {
  std::string old_path;
  std::string new_path;
  std::string output;
  Profile profile = Profile::kSmallest;
};

void run_diff(const DiffArguments& arguments, Console& console) {
  const FileDelta delta =
      diff_files(arguments.locate(arguments.old_path), arguments.locate(arguments.new_path),
                 arguments.output, {arguments.profile, arguments.threads, console.call()});
  for (const std::string& text : delta.advice) console.warn(text);
  console.print(
      {{"from", to_hex(delta.from)},
       {"to", to_hex(delta.to)},
       {"changed", delta.changed},
       {"elements", delta.elements},
       {"bytes", delta.bytes},
       {"dense_bytes", delta.dense_bytes}},
      fmt::format("{}: {}", printable(arguments.output),
                  format_change(delta.changed, delta.elements, delta.bytes, delta.dense_bytes)));
}

}  // namespace

void add_diff(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add("diff", "Write the delta between two checkpoints", run_diff);
  add_path(verb, "OLD", arguments.old_path, "The checkpoint that the receiver has")->required();
  add_path(verb, "NEW", arguments.new_path, "The checkpoint that it is to get")->required();
  add_path(verb, "-o,--output", arguments.output, "The delta to write")->required();
  add_profile(verb, arguments.profile);
}

}  // namespace sparsesync::cli
