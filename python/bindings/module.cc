#include "bindings.h"
#include "command.h"
#include "gil.h"

NB_MODULE(_core, module) {
  using namespace sparsesync::python;
  // Objects that a daemon thread still holds at exit are no leak.
  nb::set_leak_warnings(false);
  module.attr("__version__") = SPARSESYNC_VERSION;
  bind_errors(module);
  bind_weights(module);
  bind_engines(module);
  bind_groups(module);
  bind_trackers(module);
  bind_deltas(module);
  bind_stores(module);
  bind_python_stores(module);
  bind_streams(module);
  bind_fleets(module);
  module.def("run_command", [](const std::vector<nb::bytes>& encoded) {
    std::vector<std::string> words;
    words.reserve(encoded.size());
    for (const nb::bytes& word : encoded) words.emplace_back(word.c_str(), word.size());
    return without_gil([&] { return sparsesync::cli::run_command(std::move(words)); });
  });
}
