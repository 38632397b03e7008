#pragma once

#include <span>
#include <string>

#include "sparsesync/bytes.h"

namespace sparsesync::cuda {

struct SourceFile {
  const char* name;  // As it is included.
  const char* text;
};

// The kernels and all that they include. The build embeds them.
std::span<const SourceFile> kernel_sources();

struct CompiledKernels {
  Buffer image;
  std::string log;  // It has each kernel's registers and spills.
};

// `architecture` is a number such as 90, and `cuda_major` the newest CUDA that the driver can run.
// Both use an NVRTC that the process has loaded, or else one on the library path. They throw Error.
CompiledKernels compile_kernels(int architecture, int cuda_major);
// The image alone, by way of a cache in the user's home.
Buffer kernel_image(int architecture, int cuda_major);

}  // namespace sparsesync::cuda
