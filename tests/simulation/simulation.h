#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "support/model.h"

namespace sparsesync::test {

using Tally = std::map<std::string, std::uint64_t>;

// The weights that every run starts from.
Model simulated_base();

// Runs trainers, workers and an operator on the real library over a flaky store, checks each claim
// against what was really published, and then requires convergence without faults. Returns what
// happened how often. Throws std::logic_error if a guarantee breaks.
Tally simulate(std::uint64_t seed, const std::filesystem::path& saved_base);

}  // namespace sparsesync::test
