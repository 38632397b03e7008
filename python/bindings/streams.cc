#include <nanobind/stl/variant.h>

#include "callback.h"
#include "delta/update_kind.h"
#include "model/quantization_plan.h"
#include "sparsesync/publisher.h"
#include "sparsesync/subscriber.h"

namespace sparsesync::python {
namespace {

nb::dict to_dict(const Report& report) {
  nb::dict fields;
  fields["version"] = report.version;
  fields["digest"] = report.digest;
  fields["full"] = report.full;
  fields["changed"] = report.changed;
  fields["elements"] = report.elements;
  fields["bytes"] = report.bytes;
  fields["dense_bytes"] = report.dense_bytes;
  fields["anchor_bytes"] = report.anchor_bytes;
  fields["encode_seconds"] = report.encode_seconds;
  fields["upload_seconds"] = report.upload_seconds;
  fields["backend"] = report.backend;
  fields["bus_bytes"] = report.bus_bytes;
  fields["warning"] = report.warning;
  return fields;
}

// Dropping a publisher waits for its uploads, which may need the GIL.
struct PublisherHolder {
  std::unique_ptr<Publisher> publisher;

  ~PublisherHolder() {
    without_gil([&] { publisher.reset(); });
  }
};

void bind_publisher(nb::module_& module) {
  nb::enum_<SnapshotPlace>(module, "SnapshotPlace")
      .value("host", SnapshotPlace::kHost)
      .value("device", SnapshotPlace::kDevice);
  nb::class_<PublisherOptions>(module, "PublisherOptions")
      .def(nb::init())
      .def_rw("base", &PublisherOptions::base)
      .def_rw("upload_base", &PublisherOptions::upload_base)
      .def_rw("resume", &PublisherOptions::resume)
      .def_rw("profile", &PublisherOptions::profile)
      .def_rw("keep", &PublisherOptions::keep)
      .def_rw("bucket_bytes", &PublisherOptions::bucket_bytes)
      .def_rw("threads", &PublisherOptions::threads)
      .def_rw("snapshot_dir", &PublisherOptions::snapshot_dir)
      .def_rw("group", &PublisherOptions::group)
      .def_rw("tracker", &PublisherOptions::tracker)
      .def_rw("snapshot", &PublisherOptions::snapshot)
      .def_rw("quantize_skip", &PublisherOptions::quantize_skip)
      .def("call_on_commit",
           [](PublisherOptions& self, nb::object note) {
             self.on_commit = [held = hold(std::move(note))](const Report& report) {
               with_gil([&] {
                 try {
                   (*held)(to_dict(report));
                 } catch (nb::python_error& error) {
                   error.discard_as_unraisable("logging a version");
                 } catch (const std::exception&) {
                   PyErr_Clear();  // The version stands.
                 }
               });
             };
           })
      .def("quantize_as",
           [](PublisherOptions& self, const std::string& scheme) {
             self.quantize = parse_quantization(scheme).value();
           })
      .def("add_split_rule",
           [](PublisherOptions& self, std::string pattern,
              std::variant<int, std::vector<int>> ways) {
             self.split.rules.push_back({std::move(pattern), std::move(ways)});
           })
      .def("cast_to", [](PublisherOptions& self, const std::string& dtype) {
        self.dtype = parse_dtype(dtype).value();
      });
  module.def("quantization_names", &quantization_names);

  nb::class_<PendingPublish>(module, "PendingPublish")
      .def("done", &PendingPublish::done)
      .def("result", [](PendingPublish& self, Timeout timeout) {
        return to_dict(
            run_timed(timeout, [&](const CallOptions& call) { return self.result(call); }));
      });
  nb::class_<PublisherHolder>(module, "Publisher")
      .def("__init__",
           [](PublisherHolder* self, const std::shared_ptr<Store>& store,
              const PublisherOptions& options, Timeout timeout) {
             run_timed(timeout, [&](const CallOptions& call) {
               new (self) PublisherHolder{std::make_unique<Publisher>(store, options, call)};
             });
           })
      .def("publish",
           [](PublisherHolder& self, Source& weights, std::string metadata, bool full,
              Path side_files, Timeout timeout) {
             const PublishOptions options{std::move(metadata), full, std::move(side_files),
                                          interruptible(timeout)};
             return to_dict(without_gil([&] { return self.publisher->publish(weights, options); }));
           })
      .def("publish_async",
           [](PublisherHolder& self, Source& weights, std::string metadata, bool full,
              Path side_files, Timeout timeout) {
             const PublishOptions options{std::move(metadata), full, std::move(side_files),
                                          interruptible(timeout)};
             return without_gil([&] { return self.publisher->publish_async(weights, options); });
           })
      .def("take_advice", [](PublisherHolder& self) { return self.publisher->take_advice(); })
      .def("close", [](PublisherHolder& self, Timeout timeout) {
        run_timed(timeout, [&](const CallOptions& call) { self.publisher->close(call); });
      });
}

void bind_subscriber(nb::module_& module) {
  nb::class_<UpdateInfo>(module, "UpdateInfo")
      .def_ro("version", &UpdateInfo::version)
      .def_ro("digest", &UpdateInfo::digest)
      .def_ro("metadata", &UpdateInfo::metadata)
      .def_ro("changed_tensors", &UpdateInfo::changed_tensors)
      .def_ro("bytes", &UpdateInfo::bytes)
      .def_ro("undoable", &UpdateInfo::undoable)
      .def_ro("backend", &UpdateInfo::backend)
      .def_ro("bus_bytes", &UpdateInfo::bus_bytes)
      .def_ro("warning", &UpdateInfo::warning)
      .def_prop_ro("kind", [](const UpdateInfo& self) { return std::string(name_of(self.kind)); })
      .def_ro("repaired_tensors", &UpdateInfo::repaired_tensors)
      .def_ro("fetch_seconds", &UpdateInfo::fetch_seconds)
      .def_ro("verify_seconds", &UpdateInfo::verify_seconds)
      .def_ro("commit_seconds", &UpdateInfo::commit_seconds);
  nb::class_<Update>(module, "Update")
      .def("info", &Update::info, nb::rv_policy::reference_internal)
      .def("commit",
           [](Update& self, Timeout timeout) {
             run_timed(timeout, [&](const CallOptions& call) { self.commit(call); });
           })
      .def("undo", [](Update& self, Timeout timeout) {
        run_timed(timeout, [&](const CallOptions& call) { self.undo(call); });
      });
  nb::class_<Subscriber>(module, "Subscriber")
      .def("__init__",
           [](Subscriber* self, std::shared_ptr<Store> store, std::shared_ptr<Target> weights,
              Path base, std::optional<std::vector<std::string>> only, Path cache_dir,
              Count patch_bytes, int threads, std::optional<std::shared_ptr<Group>> group) {
             new (self)
                 Subscriber(std::move(store), std::move(weights),
                            {std::move(base), std::move(only), std::move(cache_dir), patch_bytes,
                             threads, system_runtime(), std::move(group).value_or(nullptr)});
           })
      .def("obtain",
           [](Subscriber& self, Count version, double wait, bool commits, Timeout timeout) {
             const SyncOptions options{version, Seconds(wait), interruptible(timeout)};
             return without_gil(
                 [&] { return commits ? self.sync(options) : self.prepare(options); });
           })
      .def("close", &Subscriber::close)
      .def("version", &Subscriber::version);
}

}  // namespace

void bind_streams(nb::module_& module) {
  bind_publisher(module);
  bind_subscriber(module);
}

}  // namespace sparsesync::python
