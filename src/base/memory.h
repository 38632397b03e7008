#pragma once

#include <cstdint>
#include <memory>

namespace sparsesync {

// Zeroed memory straight from the kernel, which gets all of it back when it is freed.
std::shared_ptr<std::uint8_t> allocate_pages(std::uint64_t bytes);

}  // namespace sparsesync
