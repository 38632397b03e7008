#include "command.h"

#include "analyze/units.h"
#include "base/text.h"
#include "callback.h"

namespace sparsesync::python {

void bind_command(nb::module_& module) {
  module.def("run_command", [](const std::vector<nb::bytes>& encoded, nb::object load_renderer,
                               nb::object find_on_hub) {
    std::vector<std::string> words;
    words.reserve(encoded.size());
    for (const nb::bytes& word : encoded) words.emplace_back(word.c_str(), word.size());
    const auto load = [loader = hold(std::move(load_renderer))]() -> cli::Renderer {
      const Held render = call_python([&] { return hold((*loader)()); });
      return [render](const std::string& summary) {
        return call_python([&] { return nb::cast<std::string>((*render)(summary)); });
      };
    };
    const auto find = [finder = hold(std::move(find_on_hub))](const std::string& text) {
      return call_python([&] {
        const auto found = nb::cast<nb::bytes>((*finder)(nb::bytes(text.data(), text.size())));
        return std::string(found.c_str(), found.size());
      });
    };
    return without_gil([&] { return cli::run_command(std::move(words), {load, find}); });
  });

  // The report writes text and figures as the terminal does.
  module.def("printable", [](const std::string& text) { return printable(text); });
  module.def("format_bandwidth", &format_bandwidth);
  module.def("format_bytes", &format_bytes);
  module.def("format_ratio", &format_ratio);
  module.def("format_seconds", &format_seconds);
  module.def("format_share", &format_share);
  module.def("parse_size", [](const std::string& text) { return parse_size(text); });
}

}  // namespace sparsesync::python
