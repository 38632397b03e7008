#include "base/fail.h"
#include "checkpoint/file_delta.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct InspectArguments : CommonArguments {
  std::string delta;
};

void run_inspect(const InspectArguments& arguments, Console& console) {
  Spool spool;
  const std::shared_ptr<const Payloads> delta = read_delta_file(arguments.delta, spool);
  const Schema& schema = *delta->schema();
  const Table& table = delta->table();
  std::vector<std::uint64_t> payload_bytes(schema.size());
  for (const Payload& payload : delta->all()) payload_bytes[payload.tensor] += payload.bytes.size();

  Json tensors = Json::array();
  std::string rows;
  std::uint64_t total_changed = 0;
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    const TensorSpec& spec = schema[tensor];
    const std::uint64_t changed = delta->changed(tensor);
    total_changed += changed;
    tensors.push_back({{"name", spec.name},
                       {"dtype", dtype_name(spec.dtype)},
                       {"shape", spec.shape},
                       {"changed", changed},
                       {"bytes", payload_bytes[tensor]}});
    if (changed == 0) continue;
    rows += fmt::format("\n{:>12} {:>9}  {} {}", changed, format_bytes(payload_bytes[tensor]),
                        printable(spec.name), describe(spec.dtype, spec.shape));
  }

  const std::uint64_t bytes = fs::file_size(arguments.delta);
  const std::string from = to_hex(table.from.value());
  const char* profile = table.profile == Profile::kSliceable ? "sliceable" : "smallest";
  std::string text =
      fmt::format("from     {}\nto       {}\nprofile  {}\ntensors  {}\ndelta    {}", from,
                  to_hex(table.to), profile, schema.size(),
                  format_change(total_changed, schema.total_cells(), bytes, schema.dense_bytes()));
  if (total_changed != 0) {
    text += fmt::format(", {:.2f} bits per change\n\n{:>12} {:>9}  tensor{}",
                        8 * static_cast<double>(bytes) / static_cast<double>(total_changed),
                        "changed", "size", rows);
  }
  console.print({{"from", from},
                 {"to", to_hex(table.to)},
                 {"profile", profile},
                 {"changed", total_changed},
                 {"elements", schema.total_cells()},
                 {"bytes", bytes},
                 {"dense_bytes", schema.dense_bytes()},
                 {"tensors", std::move(tensors)}},
                text);
}

}  // namespace

void add_inspect(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add("inspect", "Check a delta and describe it", run_inspect, false);
  add_path(verb, "DELTA", arguments.delta, "A file that diff wrote")->required();
}

}  // namespace sparsesync::cli
