#pragma once

#include <future>

#include "base/threads.h"
#include "bindings.h"
#include "gil.h"
#include "sparsesync/bytes.h"
#include "sparsesync/error.h"

// Calls from the library into Python.
namespace sparsesync::python {

// A Python object that any thread may copy and drop.
using Held = std::shared_ptr<nb::object>;
Held hold(nb::object object);

// Throws the library's error for a Python one. Needs the GIL.
[[noreturn]] void rethrow_for_library(nb::python_error& error);

// Takes the GIL for `call`, whose result must hold no Python object.
template <typename Call>
auto call_python(Call call) {
  return with_gil([&] {
    try {
      return call();
    } catch (nb::python_error& error) {
      rethrow_for_library(error);
    }
  });
}

// The same on another thread, so that a deadline holds however long Python blocks. `call` may
// outlive its caller, and must own what it uses.
template <typename Call>
auto start_python(Call call) {
  std::packaged_task task([call = std::move(call)] { return call_python(call); });
  auto result = task.get_future();
  start_thread(std::move(task)).detach();
  return result;
}

// `result` is still valid if the deadline throws.
template <typename Result>
Result await_python(std::future<Result>& result, const Deadline& deadline,
                    const std::string& doing) {
  const Deadline bounded = deadline.for_waiting();
  while (result.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
    bounded.check(doing);
  }
  return result.get();
}

template <typename Call>
auto call_python(Call call, const Deadline& deadline, const std::string& doing) {
  auto result = start_python(std::move(call));
  return await_python(result, deadline, doing);
}

inline nb::bytes to_python(Bytes bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

// A copy of any contiguous buffer. Needs the GIL.
Buffer from_python(nb::handle buffer);

}  // namespace sparsesync::python
