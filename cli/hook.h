#pragma once

#include <map>
#include <string>

#include "base/file.h"

namespace sparsesync::cli {

// Runs a command in the shell and waits for its end, passing on SIGINT and SIGTERM as SIGTERM.
// Values reach it through the environment alone, so none is ever read as shell syntax. Throws
// std::runtime_error unless it exits with 0.
// The command inherits a shared lock on `lock`. If the command or this process is killed, whatever
// it has started keeps that lock.
void run_hook(const std::string& command, const std::map<std::string, std::string>& environment,
              const File& lock, bool keeps_stdout_clean);

}  // namespace sparsesync::cli
