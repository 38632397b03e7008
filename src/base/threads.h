#pragma once

#include <system_error>
#include <thread>

#include "base/fail.h"
#include "base/memory.h"

namespace sparsesync {

// Its stack, and what its first steps allocate.
std::uint64_t bytes_for_a_thread();
// glibc allocates it at its first use, such as the first exception, and ends the process if it
// cannot. So a thread takes it before it does anything that may use up the memory.
void take_thread_local_memory();

// Throws StoreError if the process is at a limit.
template <typename Act>
std::jthread start_thread(Act act) {
  try {
    allocate_pages(bytes_for_a_thread());
    return std::jthread([act = std::move(act)](const std::stop_token& stop) mutable {
      take_thread_local_memory();
      if constexpr (std::invocable<Act&, const std::stop_token&>) {
        act(stop);
      } else {
        act();
      }
    });
  } catch (const std::system_error& error) {
    fail<StoreError>("cannot start a thread: {}. Raise the limit on threads (ulimit -u).",
                     error.what());
  } catch (const std::bad_alloc&) {
    fail<StoreError>("cannot start a thread: there is no memory for it.");
  }
}

}  // namespace sparsesync
