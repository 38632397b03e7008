#pragma once

#include <vector>

#include "sparsesync/bytes.h"

namespace sparsesync::test {

// A broadcast message, whose content also serves as the text of paths, headers and URLs.
void parse_message(Bytes input);
std::vector<Buffer> valid_messages();

}  // namespace sparsesync::test
