#include "backend/choice.h"

#include <cstdlib>

#include "base/fail.h"

namespace sparsesync {

BackendChoice backend_choice() {
  const char* given = ::secure_getenv("SPARSESYNC_BACKEND");
  const std::string_view name = given != nullptr ? given : "";
  if (name.empty() || name == "auto") return BackendChoice::kAuto;
  if (name == "host") return BackendChoice::kHost;
  if (name == "cuda") return BackendChoice::kCuda;
  if (name == "emulated") return BackendChoice::kEmulated;
  fail<std::invalid_argument>("SPARSESYNC_BACKEND must be auto, host, cuda or emulated, not {}",
                              quote(name));
}

}  // namespace sparsesync
