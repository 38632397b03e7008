#pragma once

#include <vector>

#include "sparsesync/bytes.h"

namespace sparsesync::test {

// The device's decoder, on the emulated driver. It must also decide just as the host's does.
void parse_chunk_on_device(Bytes input);
std::vector<Buffer> valid_device_chunks();

}  // namespace sparsesync::test
