#include "bindings.h"
#include "gil.h"
#include "sparsesync/tracker.h"

namespace sparsesync::python {

void bind_trackers(nb::module_& module) {
  const auto step = [](void (Tracker::*half)(Source&, const CallOptions&)) {
    return [half](Tracker& self, Source& weights) {
      run_timed(std::nullopt, [&](const CallOptions& call) { (self.*half)(weights, call); });
    };
  };
  nb::class_<Tracker>(module, "Tracker")
      .def(nb::init<int>())
      .def("begin_step", step(&Tracker::begin_step))
      .def("end_step", step(&Tracker::end_step))
      .def("cast",
           [](Tracker& self, Source& master, Target& working) {
             run_timed(std::nullopt,
                       [&](const CallOptions& call) { self.cast(master, working, call); });
           })
      .def("bytes", [](const Tracker& self) { return without_gil([&] { return self.bytes(); }); })
      .def("missed",
           [](const Tracker& self) { return without_gil([&] { return self.missed(); }); });
}

}  // namespace sparsesync::python
