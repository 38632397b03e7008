#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct DigestArguments : CommonArguments {
  std::string checkpoint;
};

void run_digest(const DigestArguments& arguments, Console& console) {
  const std::string hex = digest(*open_checkpoint(arguments.locate(arguments.checkpoint)),
                                 {arguments.threads, console.call()});
  console.print({{"digest", hex}}, hex);
}

}  // namespace

void add_digest(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add("digest", "Print the digest of a checkpoint's tensors", run_digest);
  add_path(verb, "CHECKPOINT", arguments.checkpoint, "A safetensors file or folder")->required();
}

}  // namespace sparsesync::cli
