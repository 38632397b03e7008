#pragma once

#include <string_view>
#include <vector>

#include "sparsesync/bytes.h"

namespace sparsesync::test {

// One of our parsers. Checksums are computed over the input, so that it reaches the decoder.
struct FuzzTarget {
  std::string_view name;
  // Throws sparsesync::Error for bad input. Anything else that goes wrong is a finding.
  void (*parse)(Bytes input);
  std::vector<Buffer> (*valid_inputs)();
};

const std::vector<FuzzTarget>& fuzz_targets();

}  // namespace sparsesync::test
