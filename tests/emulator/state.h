#pragma once

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>

#include "emulator.h"

namespace sparsesync::emulator {

// Every call into the emulator holds the mutex, so kernels run one at a time.
struct State {
  std::recursive_mutex mutex;
  Settings settings;
  Counts counts;
  std::set<std::string> barriers;
  std::minstd_rand random;
};

// Never destroyed, since a program may free memory as it exits.
inline State& state() {
  static State& all = *new State();
  return all;
}

[[noreturn]] inline void fault(const char* what) {
  std::fprintf(stderr, "emulated CUDA driver: %s\n", what);
  std::abort();
}

}  // namespace sparsesync::emulator
