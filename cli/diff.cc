#include "base/fail.h"
#include "checkpoint/file_delta.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_diff(const Arguments& arguments, Console& console) {
  const DeltaSummary delta = diff_files(arguments.path, arguments.paths.at(0), arguments.output,
                                        {arguments.profile(), arguments.threads, console.call()});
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

}  // namespace sparsesync::cli
