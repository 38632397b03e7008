#pragma once

#include <memory>

namespace sparsesync {

void keep_until_thread_ends(std::shared_ptr<void> object);

// A new T that lasts as long as this thread, to bind to a thread_local reference. A thread_local
// must not have a destructor of its own: glibc ends the process if it has no memory to record one.
template <typename T>
T& make_thread_scratch() {
  const auto scratch = std::make_shared<T>();
  keep_until_thread_ends(scratch);
  return *scratch;
}

}  // namespace sparsesync
