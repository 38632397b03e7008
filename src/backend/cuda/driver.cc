#include "backend/cuda/driver.h"

namespace sparsesync::cuda {
namespace {

Driver open_driver(bool is_emulated) {
  void* library = ::dlopen(is_emulated ? "libsparsesync_emulator.so" : "libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fail<UnsupportedError>("{}", is_emulated ? "this build has no emulated driver"
                                             : "NVIDIA's driver, libcuda.so.1, is not installed");
  }
  Driver driver{library, is_emulated};
  driver.call(driver.init, 0U);
  return driver;
}

}  // namespace

void Driver::require(int status, const char* call) const {
  if (status == kSuccess) return;
  const char* description = nullptr;
  describe_error(status, &description);
  fail<Error>("CUDA error {} in {}: {}", status, call,
              description != nullptr ? description : "unknown");
}

const Driver& load_driver(bool is_emulated) {
  if (is_emulated) {
    static const Driver emulated = open_driver(true);
    return emulated;
  }
  static const Driver real = open_driver(false);
  return real;
}

}  // namespace sparsesync::cuda
