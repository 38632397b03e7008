#include "verbs.h"

namespace sparsesync::cli {

void run_digest(const Arguments& arguments, Console& console) {
  const std::string hex =
      digest(*open_checkpoint(arguments.path), {arguments.threads, console.call()});
  console.print({{"digest", hex}}, hex);
}

}  // namespace sparsesync::cli
