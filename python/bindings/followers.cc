#include "bindings.h"
#include "follow/follower.h"
#include "gil.h"

namespace sparsesync::python {

void bind_followers(nb::module_& module) {
  nb::class_<Follower>(module, "Follower")
      .def("__init__",
           [](Follower* self, std::shared_ptr<Store> store, const std::vector<std::string>& urls,
              std::string engine, std::string in_flight, std::optional<fs::path> mirror,
              std::optional<fs::path> base, int threads) {
             new (self) Follower(std::move(store), urls,
                                 {std::move(engine),
                                  std::move(in_flight),
                                  std::move(mirror),
                                  {.base = std::move(base), .threads = threads}});
           })
      .def("sync",
           [](Follower& self, std::optional<std::uint64_t> version, Timeout timeout) {
             const Deadline deadline(interruptible(timeout));
             return without_gil([&] { return self.sync(version, deadline).manifest->version; });
           })
      .def("is_ready", &Follower::is_ready);
}

}  // namespace sparsesync::python
