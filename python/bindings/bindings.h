#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace sparsesync::python {

namespace nb = nanobind;

using Path = std::optional<std::filesystem::path>;
using Count = std::optional<std::uint64_t>;

void bind_errors(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_engines(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_trackers(nb::module_& module);
void bind_deltas(nb::module_& module);
void bind_stores(nb::module_& module);
void bind_python_stores(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_readers(nb::module_& module);
void bind_followers(nb::module_& module);
void bind_command(nb::module_& module);

}  // namespace sparsesync::python
