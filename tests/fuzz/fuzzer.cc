// The libFuzzer entry points. SPARSESYNC_FUZZ_TARGET picks the parser. Without it, the program
// writes each parser's valid inputs into a folder of its name, under the folder that it is given.

#include <cstdlib>

#include "base/raw.h"
#include "fuzz/targets.h"
#include "sparsesync/error.h"
#include "support/model.h"

namespace {

const sparsesync::test::FuzzTarget* chosen = nullptr;

void write_corpora(const std::filesystem::path& folder) {
  for (const sparsesync::test::FuzzTarget& target : sparsesync::test::fuzz_targets()) {
    int number = 0;
    for (const sparsesync::Buffer& input : target.valid_inputs()) {
      sparsesync::test::write_file(folder / target.name / std::to_string(number++),
                                   sparsesync::text_of(input));
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  const char* name = ::secure_getenv("SPARSESYNC_FUZZ_TARGET");
  for (const sparsesync::test::FuzzTarget& target : sparsesync::test::fuzz_targets()) {
    if (name != nullptr && target.name == name) chosen = &target;
  }
  if (chosen != nullptr) return 0;
  const bool writes_corpora = name == nullptr && *count == 2;
  if (writes_corpora) write_corpora((*words)[1]);
  std::_Exit(writes_corpora ? 0 : 2);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    chosen->parse({data, size});
  } catch (const sparsesync::Error&) {
    // A refusal is what bad input should get.
  }
  return 0;
}
