#pragma once

#include <cstdint>
#include <string_view>

#include "backend/cuda/tasks.h"

namespace sparsesync::emulator {

struct Function {
  void (*body)(cuda::Launch);
  cuda::KernelShape shape;
  std::uint32_t most_shared_bytes = 48 * 1024;
};

// Null if there is no such kernel.
Function* find_function(std::string_view name);

struct Grid {
  int device = 0;
  std::uint32_t blocks = 0;
  std::uint32_t threads = 0;
  std::uint32_t shared_bytes = 0;
};

void run_grid(const Function& function, const Grid& grid, const cuda::Launch& argument);

// What a running thread sees.
struct Running {
  struct Index {
    std::uint32_t x = 0;
  };

  int device = 0;
  Index thread;
  Index block;
  void* shared_memory = nullptr;
};
inline Running running;

// `site` is a literal, whose address tells one barrier from another.
void reach_barrier(const char* site);

}  // namespace sparsesync::emulator
