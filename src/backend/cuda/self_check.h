#pragma once

#include "backend/cuda/device.h"

namespace sparsesync::cuda {

// Takes a few chunks through every kernel. Throws Error unless each result is the host's.
void check_against_host(Device& device);

}  // namespace sparsesync::cuda
