#include "backend/choice.h"

#include <cstdlib>

#include "base/fail.h"

namespace sparsesync {

std::string backend_setting() {
  const char* value = ::secure_getenv("SPARSESYNC_BACKEND");
  return value != nullptr ? value : "";
}

BackendChoice backend_choice() {
  const std::string name = backend_setting();
  if (name.empty() || name == "auto") return BackendChoice::kAuto;
  if (name == "host") return BackendChoice::kHost;
  if (name == "cuda") return BackendChoice::kCuda;
  if (name == "emulated") return BackendChoice::kEmulated;
  fail<std::invalid_argument>("SPARSESYNC_BACKEND must be auto, host, cuda or emulated, not {}",
                              quote(name));
}

}  // namespace sparsesync
