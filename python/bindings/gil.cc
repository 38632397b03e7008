#include "gil.h"

#include "bindings.h"

namespace sparsesync::python {

CallOptions interruptible(std::optional<double> timeout_seconds) {
  using Clock = std::chrono::steady_clock;
  // Taking the GIL more often would slow both this call and Python's other threads.
  static constexpr std::chrono::milliseconds kInterval(50);
  CallOptions options{.timeout = std::optional<Seconds>(timeout_seconds)};
  options.on_progress =
      [next = std::make_shared<Clock::time_point>(Clock::now() + kInterval)](double) {
        if (Clock::now() < *next) return;
        with_gil([] {
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
        });
        *next = Clock::now() + kInterval;
      };
  options.on_retry = [](std::string_view failure) {
    with_gil(
        [&] { nb::module_::import_("sparsesync._log").attr("note_retry")(std::string(failure)); });
  };
  return options;
}

}  // namespace sparsesync::python
