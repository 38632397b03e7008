#include <nanobind/stl/pair.h>

#include <cstring>
#include <deque>

#include "base/text.h"
#include "python_arrays.h"
#include "subscribe/loader.h"
#include "tensor/chunks.h"

namespace sparsesync::python {
namespace {

std::size_t tensor_named(const TensorReader& tensors, const std::string& name) {
  return tensors.schema().find(name).value();
}

// The methods are those of EngineProvider in torch/_engine.py.
class PythonEngine final : public PythonArrays, public Loader {
 public:
  explicit PythonEngine(nb::object bridge) : PythonArrays(std::move(bridge), Use::kLive) {}

  std::optional<std::vector<std::string>> reloaded() override {
    return with_gil([&] {
      return nb::cast<std::optional<std::vector<std::string>>>(provider().attr("reloaded")());
    });
  }
  void trace(const std::shared_ptr<TensorReader>& tensors, const std::vector<std::string>& names,
             bool is_subset) override {
    drain();
    with_gil([&] { provider().attr("trace")(tensors, names, is_subset); });
  }
  void confirm_all_but(const std::vector<std::string>& names) override {
    with_gil([&] { provider().attr("confirm_all_but")(names); });
  }
  std::vector<std::string> read_by_reload() override {
    return with_gil(
        [&] { return nb::cast<std::vector<std::string>>(provider().attr("read_by_reload")); });
  }
  void reload(const std::shared_ptr<TensorReader>& tensors,
              const std::vector<std::string>& changed) override {
    drain();
    with_gil([&] { provider().attr("reload")(tensors, changed); });
  }

 private:
  [[nodiscard]] nb::object provider() const { return bridge().attr("provider"); }
};

}  // namespace

void bind_engines(nb::module_& module) {
  nb::class_<TensorReader>(module, "TensorReader")
      .def("is_remote", &TensorReader::is_remote)
      .def("describe",
           [](const TensorReader& self, const std::string& name) {
             const std::size_t tensor = tensor_named(self, name);
             return nb::make_tuple(std::string(dtype_name(self.schema()[tensor].dtype)),
                                   self.schema().cells(tensor));
           })
      .def("read", [](TensorReader& self, const std::string& name, nb::handle address) {
        auto* out = static_cast<std::uint8_t*>(pointer_in(address));
        without_gil([&] { self.read(tensor_named(self, name), out); });
      });
  module.def("boxes_overlap", [](const std::vector<std::pair<Shape, Shape>>& blocks) {
    std::deque<Box> boxes;
    std::vector<const Box*> pointers;
    pointers.reserve(blocks.size());
    for (const auto& [offset, extent] : blocks)
      pointers.push_back(&boxes.emplace_back(Box{offset, extent}));
    return find_overlap(std::move(pointers)).has_value();
  });
  module.def("quote_some", [](const std::vector<std::string>& texts) { return quote_some(texts); });
  module.def("open_engine", [](nb::object bridge) -> std::shared_ptr<Target> {
    return std::make_shared<PythonEngine>(std::move(bridge));
  });
}

}  // namespace sparsesync::python
