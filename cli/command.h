#pragma once

#include <string>
#include <vector>

namespace sparsesync::cli {

// The whole command, without the program's name. Returns 0 for success, 1 for failure and 2 for a
// mistake in usage.
int run_command(std::vector<std::string> words);

}  // namespace sparsesync::cli
