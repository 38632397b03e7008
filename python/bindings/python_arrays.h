#pragma once

#include <map>

#include "backend/choice.h"
#include "backend/device_arrays.h"
#include "bindings.h"
#include "fingerprint.h"
#include "gil.h"
#include "model/model_facts.h"
#include "sparsesync/error.h"

namespace sparsesync::python {

inline void* pointer_in(nb::handle address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how PyTorch and NumPy give their memory.
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address));
}

// Those of Block in _arrays.py.
enum BlockField : std::uint8_t {
  kName,
  kAddress,
  kDType,
  kExtent,
  kStrides,
  kWritable,
  kShape,
  kOffset,
  kDevice,
  kOwner
};

inline nb::object field_of(nb::handle block, BlockField field) {
  return block[static_cast<std::size_t>(field)];
}

template <typename Value>
Value value_of(nb::handle block, BlockField field) {
  return nb::cast<Value>(field_of(block, field));
}

inline Shard to_shard(nb::handle block) {
  return {
      value_of<std::string>(block, kName),
      {pointer_in(field_of(block, kAddress)),
       parse_dtype(value_of<std::string>(block, kDType)).value(), value_of<Shape>(block, kExtent),
       value_of<Shape>(block, kStrides), value_of<bool>(block, kWritable)},
      value_of<std::optional<Shape>>(block, kShape),
      value_of<Shape>(block, kOffset)};
}

// The methods are those of WeightsBridge in _weights.py.
class PythonArrays : public Target,
                     public Resident,
                     public Overwritable,
                     public ModelFacts,
                     private DeviceCopier {
 public:
  enum class Use : std::uint8_t { kOnce, kInBatches, kLive };

  PythonArrays(nb::object bridge, Use use) : bridge_(std::move(bridge)), use_(use) {
    load();
    release();
  }
  ~PythonArrays() override {
    with_gil([&] {
      held_.reset();
      bridge_.reset();
    });
  }
  PythonArrays(const PythonArrays&) = delete;
  PythonArrays& operator=(const PythonArrays&) = delete;

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return arrays_->shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override {
    return arrays_->read(shard, box, scratch);
  }
  [[nodiscard]] std::optional<Residence> residence(std::size_t shard) const override {
    return arrays_->residence(shard);
  }
  [[nodiscard]] std::uint64_t window_cells() const override { return arrays_->window_cells(); }
  bool advance() override { return use_ == Use::kInBatches && load(); }
  [[nodiscard]] bool is_one_pass() const override { return use_ == Use::kInBatches; }
  void choose_names(const std::function<bool(std::string_view)>& is_known) override {
    const bool has_changed = with_gil([&] {
      const auto ask = nb::cpp_function([&](const std::string& name) { return is_known(name); });
      return nb::cast<bool>(bridge_.attr("choose_names")(ask));
    });
    if (has_changed) load();
  }

  // An engine may have moved or replaced a parameter at any time.
  void refresh() override {
    if (use_ == Use::kLive && !with_gil([&] { return reuse(); })) load();
  }
  void note_no_update() override { release(); }
  void finish() override {
    with_gil([&] { bridge_.attr("note_written")(); });
    release();
  }
  void abort() noexcept override {
    try {
      release();
    } catch (const std::exception&) {
      // The failure that led here is the one to report.
    }
  }
  void vet(std::string_view metadata) override {
    const auto objection = with_gil([&] {
      return nb::cast<std::optional<std::string>>(bridge_.attr("object_to")(std::string(metadata)));
    });
    if (objection) throw MismatchError(*objection);
  }
  void begin(bool /*undoable*/) override { refresh(); }
  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override {
    return arrays_->write(patches, direction);
  }
  [[nodiscard]] bool allows_concurrent_writes() const override {
    return arrays_->allows_concurrent_writes();
  }

  [[nodiscard]] bool can_overwrite(std::size_t shard) const override {
    return arrays_->can_overwrite(shard);
  }
  void overwrite(std::size_t shard, const Box& box, Bytes cells) override {
    arrays_->overwrite(shard, box, cells);
  }

  [[nodiscard]] bool is_model() const override {
    return with_gil([&] { return !facts().is_none(); });
  }
  [[nodiscard]] bool has_trait(const std::string& name, Trait trait) const override {
    constexpr std::array kQuestions = {"is_own",    "is_exact",    "is_wide",
                                       "is_unused", "is_optional", "is_rearranged"};
    const char* question = kQuestions.at(static_cast<std::size_t>(trait));
    return with_gil([&] { return nb::cast<bool>(facts().attr(question)(name)); });
  }
  [[nodiscard]] std::vector<std::string> shard_names(const std::string& name) const override {
    return with_gil(
        [&] { return nb::cast<std::vector<std::string>>(facts().attr("shard_names")(name)); });
  }
  [[nodiscard]] SideFiles config_files() const override {
    const auto texts = with_gil([&] {
      return nb::cast<std::map<std::string, std::string>>(facts().attr("config_files")());
    });
    SideFiles files;
    for (const auto& [name, text] : texts) files[name].assign(text.begin(), text.end());
    return files;
  }

 protected:
  [[nodiscard]] nb::handle bridge() const { return bridge_; }
  void drain() override {
    with_gil([&] { bridge_.attr("drain")(); });
  }

 private:
  // ModelFacts in _providers.py, or None.
  [[nodiscard]] nb::object facts() const { return bridge_.attr("provider").attr("facts"); }

  // Listing many tensors anew would be most of a small update, and of its pause. It returns whether
  // the arrays are as they were, and ready again.
  bool reuse() {
    const bool is_held = held_.is_valid();
    if (!fingerprint_ || choice_ != backend_setting() || (!is_held && arrays_->has_moved_shards()))
      return false;
    nb::list owners;
    if (fingerprint_of(bridge_.attr("arrays")(), is_held ? nullptr : &owners) != fingerprint_)
      return false;
    if (!is_held) held_ = std::move(owners);
    bridge_.attr("follow_caller")();
    arrays_->forget_what_was_read();
    return true;
  }

  bool load() {
    return with_gil([&] {
      // The generator may need the memory of its last tensor for the next.
      if (use_ == Use::kInBatches) replace({}, {}, nb::object());
      fingerprint_.reset();
      nb::object blocks = bridge_.attr("collect")();
      if (blocks.is_none()) return false;
      nb::list held;
      std::vector<Shard> shards;
      std::vector<Placement> placements;
      std::map<int, Placement> on_device;
      for (const nb::handle block : blocks) {
        shards.push_back(to_shard(block));
        const int number = value_of<int>(block, kDevice);
        if (!on_device.contains(number)) on_device[number] = placement_of(block);
        const bool needs_mover = !DeviceArrays::suits_kernels(shards.back().view);
        placements.push_back(needs_mover ? Placement{.moved_from = number} : on_device[number]);
        held.append(placements.back().moved_from != MovedCells::kNotMoved
                        ? nb::borrow(block)
                        : field_of(block, kOwner));
      }
      replace(std::move(shards), std::move(placements), std::move(held));
      if (use_ == Use::kLive) fingerprint_ = fingerprint_of(bridge_.attr("arrays")(), nullptr);
      choice_ = backend_setting();
      return true;
    });
  }

  [[nodiscard]] Placement placement_of(nb::handle block) const {
    const nb::object backend = bridge_.attr("backend_for")(block);
    if (backend.is_none()) return {.moved_from = value_of<int>(block, kDevice)};
    return {nb::cast<cuda::Device*>(backend[0]), pointer_in(backend[1])};
  }

  // Otherwise an engine that offloads its weights between updates would not get the memory back.
  void release() {
    if (use_ != Use::kLive) return;
    with_gil([&] {
      held_.reset();
      bridge_.attr("release")();
    });
  }

  void replace(std::vector<Shard> shards, std::vector<Placement> placements, nb::object held) {
    arrays_ = std::make_unique<DeviceArrays>(std::move(shards), std::move(placements),
                                             static_cast<DeviceCopier*>(this));
    held_ = std::move(held);
  }

  template <typename Call>
  auto with_mover(Call call) -> decltype(call(nb::handle())) {
    return with_gil([&] { return call(bridge_.attr("copier")); });
  }
  std::uint8_t* buffer(std::size_t number) override {
    return with_mover([&](nb::handle copier) {
      return static_cast<std::uint8_t*>(pointer_in(copier.attr("bucket")(number, kBufferBytes)));
    });
  }
  void gather(std::span<const Range> ranges, std::size_t buffer) override {
    with_mover([&](nb::handle copier) {
      nb::list pieces;
      for (const Range& range : ranges)
        pieces.append(nb::make_tuple(held_[range.shard], range.first, range.bytes));
      copier.attr("gather")(pieces, buffer);
    });
  }
  std::uint64_t scatter(const Scatter& job, std::size_t buffer) override {
    return with_mover([&](nb::handle copier) {
      return nb::cast<std::uint64_t>(copier.attr("scatter")(
          held_[job.shard], job.origin, job.span, job.cell_bytes, job.count, job.runs, buffer));
    });
  }

  nb::object bridge_;
  Use use_;
  // For each shard, what keeps its memory alive. That is its Block if it is moved, and otherwise
  // only the Block's owner, which is much quicker to let go of.
  nb::object held_;
  std::unique_ptr<DeviceArrays> arrays_;
  // What those were made from.
  std::optional<Hash128> fingerprint_;
  std::string choice_;
};

}  // namespace sparsesync::python
