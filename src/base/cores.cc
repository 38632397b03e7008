#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/number.h"
#include "sparsesync/runtime.h"

namespace sparsesync {
namespace {

// More gain little, since memory sets the pace.
constexpr std::uint64_t kMostDefaultThreads = 8;

// A container may be given less time than the cores that it sees have.
std::uint64_t usable_cores() {
  cpu_set_t allowed;
  const int seen = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  std::uint64_t quota = 0;
  std::uint64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return std::min(static_cast<std::uint64_t>(seen), period == 0 ? UINT64_MAX : quota / period);
}

// Ray and the engines do not tell, but they start a rank for each GPU.
std::uint64_t ranks_on_host() {
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"}) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (const auto ranks = parse_number(value != nullptr ? value : "")) return *ranks;
  }
  std::error_code ignored;
  return static_cast<std::uint64_t>(
      std::distance(std::filesystem::directory_iterator("/proc/driver/nvidia/gpus", ignored), {}));
}

}  // namespace

int default_threads() {
  const std::uint64_t share = usable_cores() / std::max<std::uint64_t>(ranks_on_host(), 1);
  return static_cast<int>(std::clamp<std::uint64_t>(share, 1, kMostDefaultThreads));
}

}  // namespace sparsesync
