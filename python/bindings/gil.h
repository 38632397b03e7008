#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

#include <optional>

#include "base/threads.h"
#include "sparsesync/runtime.h"

namespace sparsesync::python {

// While the interpreter shuts down, it ends a daemon thread that asks for the GIL by unwinding it,
// which aborts the process at the first C++ destructor. Such a thread waits for the exit instead.
template <typename Call>
auto park_at_shutdown(Call call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

template <typename Call>
auto without_gil(Call call) {
  take_thread_local_memory();
  struct Release {
    PyThreadState* state = PyEval_SaveThread();
    ~Release() {
      park_at_shutdown([&] { PyEval_RestoreThread(state); });
    }
  } const release;
  return call();
}

template <typename Call>
auto with_gil(Call call) {
  struct Acquire {
    PyGILState_STATE state = park_at_shutdown(PyGILState_Ensure);
    ~Acquire() { PyGILState_Release(state); }
  } const acquire;
  return park_at_shutdown(call);
}

using Timeout = std::optional<double>;  // In seconds.

// Options that let Ctrl-C end the call. Needs the GIL.
CallOptions interruptible(Timeout timeout_seconds);

// Runs call(options) without the GIL, with such options.
template <typename Call>
auto run_timed(Timeout timeout, Call call) {
  const CallOptions options = interruptible(timeout);
  return without_gil([&] { return call(options); });
}

}  // namespace sparsesync::python
