#include "base/fail.h"
#include "checkpoint/file_delta.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct ApplyArguments : CommonArguments {
  std::string base;
  std::vector<std::string> deltas;
  std::string output;
};

void run_apply(const ApplyArguments& arguments, Console& console) {
  const std::string digest = to_hex(apply_files(
      arguments.locate(arguments.base), {arguments.deltas.begin(), arguments.deltas.end()},
      arguments.output, {arguments.threads, console.call()}));
  console.print({{"digest", digest}},
                fmt::format("{}: verified, digest {}", printable(arguments.output), digest));
}

}  // namespace

void add_apply(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add("apply", "Rebuild a checkpoint from a base and deltas", run_apply);
  add_path(verb, "BASE", arguments.base, "The checkpoint to start from")->required();
  add_path(verb, "DELTA", arguments.deltas, "Deltas, oldest first")->required();
  add_path(verb, "-o,--output", arguments.output,
           "The checkpoint to write, laid out like BASE. It may be BASE")
      ->required();
}

}  // namespace sparsesync::cli
