#include "base/fail.h"
#include "checkpoint/file_delta.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_apply(const Arguments& arguments, Console& console) {
  const std::string digest =
      to_hex(apply_files(arguments.path, {arguments.paths.begin(), arguments.paths.end()},
                         arguments.output, {arguments.threads, console.call()}));
  console.print({{"digest", digest}},
                fmt::format("{}: verified, digest {}", printable(arguments.output), digest));
}

}  // namespace sparsesync::cli
