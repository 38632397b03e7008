#include <gtest/gtest.h>

#include "fuzz/targets.h"
#include "sparsesync/error.h"
#include "support/model.h"

namespace sparsesync::test {
namespace {

// A short, seeded stand-in for `make fuzz`, which also shows that its targets reach the decoders.
TEST(Parsers, AcceptValidInputsAndRefuseMutatedOnesWithAnError) {
  Random random(1);
  for (const FuzzTarget& target : fuzz_targets()) {
    SCOPED_TRACE(target.name);
    int refusals = 0;
    for (const Buffer& valid : target.valid_inputs()) {
      target.parse(valid);
      for (int trial = 0; trial < 500; ++trial) {
        Buffer input = valid;
        for (int edit = 0; edit <= trial % 3; ++edit)
          input[random() % input.size()] ^= 1 << (random() % 8);
        if (trial % 10 == 0) input.resize(random() % input.size());
        try {
          target.parse(input);
        } catch (const Error&) {
          ++refusals;
        }
      }
    }
    EXPECT_GT(refusals, 100);
  }
}

}  // namespace
}  // namespace sparsesync::test
