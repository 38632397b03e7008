#pragma once

#include <cstdint>
#include <string>
#include <vector>

// For tests and benchmarks, which compare the instruction sets.
namespace sparsesync::kernels {

struct SimdTarget {
  std::string name;
  std::int64_t id = 0;
};

// What this build has and this CPU runs. The best comes first, and the scalar one last.
std::vector<SimdTarget> simd_targets();
// Affects the whole process, and no kernel may be running. An id of zero restores the best.
void force_simd_target(std::int64_t id);

}  // namespace sparsesync::kernels
