#include <nanobind/ndarray.h>

#include "bindings.h"
#include "gil.h"
#include "tensor/arrays.h"
#include "tensor/dtype.h"

namespace sparsesync::python {
namespace {

// The fields are those of Block in _arrays.py.
Shard to_shard(nb::handle block) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how PyTorch and NumPy give their memory.
  void* data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(block[1]));
  return {nb::cast<std::string>(block[0]),
          {data, parse_dtype(nb::cast<std::string>(block[2])).value(), nb::cast<Shape>(block[3]),
           nb::cast<Shape>(block[4]), nb::cast<bool>(block[5])},
          nb::cast<std::optional<Shape>>(block[6]),
          nb::cast<Shape>(block[7])};
}

// Arrays that Python describes on request, and that stay alive until the next request.
class PythonArrays final : public Target {
 public:
  enum class Use : std::uint8_t { kOnce, kInBatches, kLive };

  PythonArrays(nb::callable collect, Use use) : collect_(std::move(collect)), use_(use) { load(); }
  ~PythonArrays() override {
    with_gil([&] {
      blocks_.reset();
      collect_.reset();
    });
  }
  PythonArrays(const PythonArrays&) = delete;
  PythonArrays& operator=(const PythonArrays&) = delete;

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return arrays_.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return arrays_.read(shard, box, scratch);
  }
  bool advance() override { return use_ == Use::kInBatches && load(); }
  [[nodiscard]] bool is_one_pass() const override { return use_ == Use::kInBatches; }

  // An engine may have moved or replaced a parameter at any time.
  void refresh() override {
    if (use_ == Use::kLive) load();
  }
  void begin(bool /*undoable*/) override { refresh(); }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return arrays_.write(patches, direction);
  }
  [[nodiscard]] bool allows_concurrent_writes() const override { return true; }

 private:
  bool load() {
    return with_gil([&] {
      if (use_ == Use::kInBatches) {
        // The generator may need the memory of its last tensor for the next.
        arrays_ = Arrays();
        blocks_.reset();
      }
      nb::object blocks = collect_();
      if (blocks.is_none()) return false;
      std::vector<Shard> shards;
      for (const nb::handle block : blocks) shards.push_back(to_shard(block));
      arrays_ = Arrays(std::move(shards));
      blocks_ = std::move(blocks);
      return true;
    });
  }

  nb::callable collect_;
  Use use_;
  nb::object blocks_;
  Arrays arrays_;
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
  module.def("open_source", [](nb::callable collect, bool in_batches) -> std::shared_ptr<Source> {
    return std::make_shared<PythonArrays>(std::move(collect),
                                          in_batches ? Use::kInBatches : Use::kOnce);
  });
  module.def("open_target", [](nb::callable collect) -> std::shared_ptr<Target> {
    return std::make_shared<PythonArrays>(std::move(collect), Use::kLive);
  });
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
