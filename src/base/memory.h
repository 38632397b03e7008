#pragma once

#include <cstdint>
#include <memory>

#include "sparsesync/bytes.h"

namespace sparsesync {

// Zeroed memory straight from the kernel, which gets all of it back when it is freed. A forked
// child finds it zeroed again, and so never makes its parent copy a page.
std::shared_ptr<std::uint8_t> allocate_pages(std::uint64_t bytes);

// Reads a byte of each page.
void touch_pages(Bytes bytes);

}  // namespace sparsesync
