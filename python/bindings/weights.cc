#include <nanobind/ndarray.h>

#include "bindings.h"
#include "gil.h"
#include "sparsesync/error.h"
#include "tensor/device_arrays.h"
#include "tensor/dtype.h"
#include "tensor/schema.h"

namespace sparsesync::python {
namespace {

void* pointer_in(nb::handle address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how PyTorch and NumPy give their memory.
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));
}

// The fields are those of Block in _arrays.py.
Shard to_shard(nb::handle block) {
  return {nb::cast<std::string>(block[0]),
          {pointer_in(block[1]), parse_dtype(nb::cast<std::string>(block[2])).value(),
           nb::cast<Shape>(block[3]), nb::cast<Shape>(block[4]), nb::cast<bool>(block[5])},
          nb::cast<std::optional<Shape>>(block[6]),
          nb::cast<Shape>(block[7])};
}

// The methods are those of Catalog in _weights.py.
class PythonArrays final : public Target, private Mover {
 public:
  enum class Use : std::uint8_t { kOnce, kInBatches, kLive };

  PythonArrays(nb::object catalog, Use use) : catalog_(std::move(catalog)), use_(use) {
    load();
    release();
  }
  ~PythonArrays() override {
    with_gil([&] {
      blocks_.reset();
      catalog_.reset();
    });
  }
  PythonArrays(const PythonArrays&) = delete;
  PythonArrays& operator=(const PythonArrays&) = delete;

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return arrays_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return arrays_->read(shard, box, scratch);
  }
  bool advance() override { return use_ == Use::kInBatches && load(); }
  [[nodiscard]] bool is_one_pass() const override { return use_ == Use::kInBatches; }
  void choose_names(const std::function<bool(std::string_view)>& is_known) override {
    const bool has_changed = with_gil([&] {
      const auto ask = nb::cpp_function([&](const std::string& name) { return is_known(name); });
      return nb::cast<bool>(catalog_.attr("choose_names")(ask));
    });
    if (has_changed) load();
  }

  // An engine may have moved or replaced a parameter at any time.
  void refresh() override {
    if (use_ == Use::kLive) load();
  }
  void note_no_update() override { release(); }
  void finish() override { release(); }
  void vet(std::string_view metadata) override {
    const auto objection = with_gil([&] {
      return nb::cast<std::optional<std::string>>(
          catalog_.attr("object_to")(std::string(metadata)));
    });
    if (objection) throw MismatchError(*objection);
  }
  void begin(bool /*undoable*/) override {
    refresh();
    if (!arrays_->is_all_on_host()) with_mover([&](nb::handle mover) { mover.attr("drain")(); });
  }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return arrays_->write(patches, direction);
  }
  [[nodiscard]] bool allows_concurrent_writes() const override { return arrays_->is_all_on_host(); }

 private:
  bool load() {
    return with_gil([&] {
      // The generator may need the memory of its last tensor for the next.
      if (use_ == Use::kInBatches) replace({}, {}, nb::object());
      nb::object blocks = catalog_.attr("collect")();
      if (blocks.is_none()) return false;
      if (blocks.is(blocks_)) {
        arrays_->forget_what_was_read();
        return true;
      }
      std::vector<Shard> shards;
      std::vector<int> devices;
      for (const nb::handle block : blocks) {
        shards.push_back(to_shard(block));
        devices.push_back(nb::cast<int>(block[8]));
      }
      replace(std::move(shards), std::move(devices), std::move(blocks));
      return true;
    });
  }

  // Otherwise an engine that offloads its weights between updates would not get the memory back.
  void release() {
    if (use_ != Use::kLive) return;
    with_gil([&] {
      blocks_.reset();
      catalog_.attr("release")();
    });
  }

  void replace(std::vector<Shard> shards, std::vector<int> devices, nb::object blocks) {
    arrays_ = std::make_unique<DeviceArrays>(std::move(shards), std::move(devices),
                                             static_cast<Mover&>(*this));
    blocks_ = std::move(blocks);
  }

  template <typename Call>
  auto with_mover(Call call) -> decltype(call(nb::handle())) {
    return with_gil([&] { return call(catalog_.attr("mover")); });
  }
  std::uint8_t* bucket(std::size_t number) override {
    return with_mover([&](nb::handle mover) {
      return static_cast<std::uint8_t*>(pointer_in(mover.attr("bucket")(number, kBucketBytes)));
    });
  }
  void gather(std::span<const Range> ranges, std::size_t bucket) override {
    with_mover([&](nb::handle mover) {
      nb::list pieces;
      for (const Range& range : ranges)
        pieces.append(nb::make_tuple(blocks_[range.shard], range.first, range.bytes));
      mover.attr("gather")(pieces, bucket);
    });
  }
  std::uint64_t scatter(const Scatter& job, std::size_t bucket) override {
    return with_mover([&](nb::handle mover) {
      return nb::cast<std::uint64_t>(mover.attr("scatter")(blocks_[job.shard], job.origin, job.span,
                                                           job.cell_bytes, job.count, bucket));
    });
  }

  nb::object catalog_;
  Use use_;
  nb::object blocks_;  // They keep the arrays' memory alive.
  std::unique_ptr<DeviceArrays> arrays_;
};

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
  module.def("open_source", [](nb::object catalog, bool in_batches) -> std::shared_ptr<Source> {
    return std::make_shared<PythonArrays>(std::move(catalog),
                                          in_batches ? Use::kInBatches : Use::kOnce);
  });
  module.def("open_target", [](nb::object catalog) -> std::shared_ptr<Target> {
    return std::make_shared<PythonArrays>(std::move(catalog), Use::kLive);
  });
  module.def("failed_source", [](std::string why) -> std::shared_ptr<Source> {
    return std::make_shared<FailedSource>(std::move(why));
  });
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
