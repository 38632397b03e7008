#pragma once

#include "backend/cuda/device.h"

namespace sparsesync::cuda {

// The device of this number, on the driver that SPARSESYNC_BACKEND asks for. The first call loads
// the kernels and checks them, and only its allocator is used. If that fails, every call throws
// UnsupportedError with the reason.
Device& open_device(int ordinal, const Allocator& allocator = {});

}  // namespace sparsesync::cuda
