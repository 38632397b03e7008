#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct CompareArguments : StoreArguments {
  std::string checkpoint;
  std::optional<std::uint64_t> version;
  std::optional<DType> dtype;
};

void run_compare(const CompareArguments& arguments, Console& console) {
  const auto [version, tensors] =
      open_stream(arguments).compare(*open_checkpoint(arguments.locate(arguments.checkpoint)),
                                     {arguments.version, arguments.dtype, console.call()});
  std::string text = tensors.empty() ? fmt::format("it is version {}, bit for bit", version) : "";
  for (const std::string& name : tensors) text += (text.empty() ? "" : "\n") + printable(name);
  console.print({{"version", version}, {"tensors", tensors}}, text);
  if (tensors.empty()) return;
  fail<MismatchError>("tensors that differ from version {}, or that one side lacks: {}", version,
                      tensors.size());
}

}  // namespace

void add_compare(Verbs& verbs) {
  const auto [verb, arguments] = verbs.add(
      "compare", "Name the tensors in which a checkpoint differs from a version", run_compare);
  add_store(verb, arguments);
  add_path(verb, "CHECKPOINT", arguments.checkpoint, "A safetensors file or folder")->required();
  add_number(verb, "--version", arguments.version, "The default is the newest", 0);
  add_dtype(verb, arguments.dtype, "Cast the checkpoint first, as publish would");
}

}  // namespace sparsesync::cli
