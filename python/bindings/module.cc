#include "base/threads.h"
#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace sparsesync::python;
  // Objects that a daemon thread still holds at exit are no leak.
  nb::set_leak_warnings(false);
  sparsesync::take_thread_local_memory();
  module.attr("__version__") = SPARSESYNC_VERSION;
  bind_errors(module);
  bind_devices(module);
  bind_weights(module);
  bind_engines(module);
  bind_groups(module);
  bind_trackers(module);
  bind_deltas(module);
  bind_stores(module);
  bind_python_stores(module);
  bind_streams(module);
  bind_readers(module);
  bind_followers(module);
  bind_command(module);
}
