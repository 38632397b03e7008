#include <nanobind/stl/pair.h>

#include "backend/choice.h"
#include "backend/cuda/compiler.h"
#include "backend/cuda/open_device.h"
#include "callback.h"

namespace sparsesync::python {
namespace {

// allocate(bytes, stream) gives a tensor, or None if there is no room.
cuda::Allocator allocator_of(nb::object allocate) {
  return [allocate = hold(std::move(allocate))](std::uint64_t bytes, cuda::Stream stream) {
    return with_gil([&]() -> std::shared_ptr<void> {
      nb::object tensor = (*allocate)(bytes, cuda::address_of(stream));
      if (tensor.is_none()) return nullptr;
      void* memory = cuda::pointer_to(nb::cast<cuda::Address>(tensor.attr("data_ptr")()));
      return {hold(std::move(tensor)), memory};
    });
  };
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::enum_<BackendChoice>(module, "BackendChoice")
      .value("auto", BackendChoice::kAuto)
      .value("host", BackendChoice::kHost)
      .value("cuda", BackendChoice::kCuda)
      .value("emulated", BackendChoice::kEmulated);
  module.def("backend_choice", &backend_choice);
  nb::class_<cuda::Device>(module, "Device");  // NOLINT(bugprone-unused-raii): that registers it.
  module.def(
      "open_device",
      [](int ordinal, nb::object allocate) {
        const cuda::Allocator allocator = allocator_of(std::move(allocate));
        return without_gil([&] { return &cuda::open_device(ordinal, allocator); });
      },
      nb::rv_policy::reference);
  // For a report on the kernels: the compiler's log, and the shared memory of each launch.
  module.def("compile_kernels", [](int architecture, int cuda_major) {
    std::map<std::string, std::uint32_t> shared_bytes;
    for (std::size_t kernel = 0; kernel < cuda::kKernelCount; ++kernel) {
      const cuda::KernelShape shape = cuda::shape_of(static_cast<cuda::Kernel>(kernel));
      shared_bytes[shape.name] = shape.shared_bytes;
    }
    return std::pair(
        without_gil([&] { return cuda::compile_kernels(architecture, cuda_major).log; }),
        shared_bytes);
  });
}

}  // namespace sparsesync::python
