#include "base/folder.h"
#include "bindings.h"
#include "gil.h"
#include "sparsesync/mirror.h"
#include "sparsesync/stream.h"

namespace sparsesync::python {
namespace {

void bind_stream(nb::module_& module) {
  nb::class_<VersionInfo>(module, "VersionInfo")
      .def_ro("version", &VersionInfo::version)
      .def_ro("time", &VersionInfo::time)
      .def_ro("metadata", &VersionInfo::metadata)
      .def_ro("digest", &VersionInfo::digest)
      .def_ro("bytes", &VersionInfo::bytes);
  nb::class_<Stream>(module, "Stream")
      .def(
          "__init__",
          [](Stream* self, std::shared_ptr<Store> store, Path base, Path cache_dir, int threads) {
            without_gil([&] {
              new (self) Stream(std::move(store), {std::move(base), std::move(cache_dir), threads});
            });
          })
      .def("newest",
           [](Stream& self, Timeout timeout) {
             return run_timed(timeout, [&](const CallOptions& call) { return self.newest(call); });
           })
      .def("versions",
           [](Stream& self, Count last, Timeout timeout) {
             return run_timed(timeout,
                              [&](const CallOptions& call) { return self.versions(last, call); });
           })
      .def("find",
           [](Stream& self, const std::string& metadata, Timeout timeout) {
             return run_timed(timeout,
                              [&](const CallOptions& call) { return self.find(metadata, call); });
           })
      .def("compare",
           [](Stream& self, Source& weights, Count version, const std::optional<std::string>& dtype,
              Timeout timeout) {
             return run_timed(timeout, [&](const CallOptions& call) {
               return self.compare(weights,
                                   {version, dtype ? parse_dtype(*dtype) : std::nullopt, call});
             });
           })
      .def("verify",
           [](Stream& self, Timeout timeout) {
             const Audit audit =
                 run_timed(timeout, [&](const CallOptions& call) { return self.verify(call); });
             return std::vector{audit.oldest,      audit.newest,  audit.rebuilt,
                                audit.checksummed, audit.anchors, audit.spans};
           })
      .def("anchor",
           [](Stream& self, Count version, Timeout timeout) {
             return run_timed(timeout,
                              [&](const CallOptions& call) { return self.anchor(version, call); });
           })
      .def("compact",
           [](Stream& self, Timeout timeout) {
             return run_timed(timeout, [&](const CallOptions& call) { return self.compact(call); });
           })
      .def("gc", [](Stream& self, std::uint64_t keep, Timeout timeout) {
        return run_timed(timeout, [&](const CallOptions& call) { return self.gc(keep, call); });
      });
}

void bind_mirror(nb::module_& module) {
  nb::class_<Mirror>(module, "Mirror")
      .def("__init__",
           [](Mirror* self, std::shared_ptr<Store> store, const fs::path& folder, Path base,
              int threads) {
             without_gil([&] {
               new (self) Mirror(std::move(store), folder, {std::move(base), threads});
             });
           })
      .def("sync",
           [](Mirror& self, Count version, double wait, Timeout timeout) {
             return run_timed(timeout, [&](const CallOptions& call) {
               return self.sync({version, Seconds(wait), call});
             });
           })
      .def("version", &Mirror::version);
}

}  // namespace

void bind_readers(nb::module_& module) {
  bind_stream(module);
  bind_mirror(module);
}

}  // namespace sparsesync::python
