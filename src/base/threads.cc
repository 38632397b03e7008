#include "base/threads.h"

#include <pthread.h>

#include "base/bounds.h"

namespace sparsesync {

std::uint64_t bytes_for_a_thread() {
  pthread_attr_t defaults;
  std::size_t stack_bytes = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &stack_bytes);
  ::pthread_attr_destroy(&defaults);
  return stack_bytes + 2 * limits::kMiB;
}

// Each library's is allocated as one block, so touching a little of it is enough.
void take_thread_local_memory() {
  [[maybe_unused]] thread_local volatile int own = 0;
  own = std::uncaught_exceptions();
}

}  // namespace sparsesync
