#include <nanobind/ndarray.h>

#include "python_arrays.h"
#include "sparsesync/runtime.h"
#include "tensor/dtype.h"
#include "tensor/schema.h"

namespace sparsesync::python {
namespace {

// Stands in for weights that Python refused, so that the other ranks hear of it.
class FailedSource final : public Source {
 public:
  explicit FailedSource(std::string why) : why_(std::move(why)) {}
  [[nodiscard]] const std::vector<ShardInfo>& shards() const override {
    throw std::invalid_argument(why_);
  }
  Bytes read(std::size_t /*shard*/, const Box& /*box*/, Buffer& /*scratch*/) const override {
    throw std::invalid_argument(why_);
  }

 private:
  std::string why_;
};

template <typename Array>
nb::object describe_dlpack(nb::handle exporter, bool is_writable) {
  Array array;
  if (!nb::try_cast(exporter, array, false)) return nb::none();
  const nb::dlpack::dtype type = array.dtype();
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  Shape strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  for (std::int64_t& stride : strides) stride *= type.bits * type.lanes / 8;
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  const nb::capsule owner(new Array(std::move(array)),
                          [](void* held) noexcept { delete static_cast<Array*>(held); });
  return nb::make_tuple(address, nb::make_tuple(type.code, type.bits, type.lanes), shape, strides,
                        is_writable, owner);
}

}  // namespace

void bind_weights(nb::module_& module) {
  using Use = PythonArrays::Use;
  nb::class_<Source>(module, "Source");          // NOLINT(bugprone-unused-raii): that registers it.
  nb::class_<Target, Source>(module, "Target");  // NOLINT(bugprone-unused-raii)
  module.def("open_checkpoint", [](const std::filesystem::path& path) {
    return without_gil([&] { return open_checkpoint(path); });
  });
  module.def("open_source", [](nb::object bridge, bool in_batches) -> std::shared_ptr<Source> {
    return std::make_shared<PythonArrays>(std::move(bridge),
                                          in_batches ? Use::kInBatches : Use::kOnce);
  });
  module.def("open_target", [](nb::object bridge) -> std::shared_ptr<Target> {
    return std::make_shared<PythonArrays>(std::move(bridge), Use::kLive);
  });
  module.def("failed_source", [](std::string why) -> std::shared_ptr<Source> {
    return std::make_shared<FailedSource>(std::move(why));
  });
  module.def("default_threads", &default_threads);
  module.def("checkpoint_name", [](const std::string& name) { return checkpoint_name(name); });
  module.def("cell_bytes", [](const std::string& dtype) -> std::optional<std::size_t> {
    const std::optional<DType> parsed = parse_dtype(dtype);
    return parsed ? std::optional(cell_bytes(*parsed)) : std::nullopt;
  });
  module.def("describe_dlpack", [](nb::handle exporter) {
    nb::object found = describe_dlpack<nb::ndarray<nb::device::cpu>>(exporter, true);
    if (!found.is_none()) return found;
    return describe_dlpack<nb::ndarray<nb::device::cpu, nb::ro>>(exporter, false);
  });
}

}  // namespace sparsesync::python
