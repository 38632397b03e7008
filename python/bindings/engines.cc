#include <nanobind/stl/pair.h>

#include <cstring>
#include <deque>

#include "base/text.h"
#include "python_arrays.h"
#include "subscribe/loader.h"
#include "tensor/chunks.h"

namespace sparsesync::python {
namespace {

// A mirror's tensors, which Python copies into memory of its own.
struct Copy {
  std::shared_ptr<const LocalCopy> base;

  [[nodiscard]] std::size_t find(const std::string& name) const {
    return base->schema->find(name).value();
  }
  void read(const std::string& name, std::uint8_t* out) const {
    const std::size_t tensor = find(name);
    const TileGrid grid(base->schema->cells(tensor));
    Buffer scratch;
    for (std::uint64_t tile = 0; tile < grid.count(); ++tile) {
      const Bytes cells = base->map.read(tensor, grid.tile(tile), scratch);
      std::memcpy(out, cells.data(), cells.size());
      out += cells.size();
    }
  }
};

// The methods are those of EngineProvider in torch/_engine.py.
class PythonEngine final : public PythonArrays, public Loader {
 public:
  explicit PythonEngine(nb::object bridge) : PythonArrays(std::move(bridge), Use::kLive) {}

  std::optional<std::vector<std::string>> reloaded() override {
    return with_gil([&] {
      return nb::cast<std::optional<std::vector<std::string>>>(provider().attr("reloaded")());
    });
  }
  void trace(const std::shared_ptr<const LocalCopy>& copy, const std::vector<std::string>& names,
             bool is_subset) override {
    drain();
    with_gil([&] { provider().attr("trace")(Copy{copy}, names, is_subset); });
  }
  void confirm_all_but(const std::vector<std::string>& names) override {
    with_gil([&] { provider().attr("confirm_all_but")(names); });
  }
  void reload(const std::shared_ptr<const LocalCopy>& copy) override {
    drain();
    with_gil([&] { provider().attr("reload")(Copy{copy}); });
  }

 private:
  [[nodiscard]] nb::object provider() const { return bridge().attr("provider"); }
};

}  // namespace

void bind_engines(nb::module_& module) {
  nb::class_<Copy>(module, "Copy")
      .def("describe",
           [](const Copy& self, const std::string& name) {
             const std::size_t tensor = self.find(name);
             const Schema& schema = *self.base->schema;
             return nb::make_tuple(std::string(dtype_name(schema[tensor].dtype)),
                                   schema.cells(tensor));
           })
      .def("read", [](const Copy& self, const std::string& name, nb::handle address) {
        auto* out = static_cast<std::uint8_t*>(pointer_in(address));
        without_gil([&] { self.read(name, out); });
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
