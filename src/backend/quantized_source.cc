#include "backend/quantized_source.h"

#include <algorithm>
#include <map>

#include "backend/cuda/queue.h"
#include "backend/host/reading.h"
#include "base/fail.h"
#include "base/lent_buffer.h"
#include "base/raw.h"
#include "kernels/quantize.h"

namespace sparsesync {
namespace {

// The rows and columns of blocks along a shard's edges that reach into its neighbours.
std::vector<Box> shared_blocks(const ShardInfo& shard, const Quantizing& how) {
  std::vector<Box> strips;
  const Box all = how.touched_by(shard.box);
  for (std::size_t d = 0; d < 2 && volume(all.extent) != 0; ++d) {
    const std::int64_t end = shard.box.offset[d] + shard.box.extent[d];
    Box strip = all;
    strip.extent[d] = 1;
    if (shard.box.offset[d] % how.block[d] != 0) strips.push_back(strip);
    strip.offset[d] += all.extent[d] - 1;
    if (end % how.block[d] != 0 && end != shard.shape[d] &&
        (strips.empty() || strips.back() != strip)) {
      strips.push_back(strip);
    }
  }
  return strips;
}

}  // namespace

void merge_peaks(std::span<SharedPeaks> all) {
  std::map<std::pair<std::string_view, Shape>, std::vector<SharedPeaks*>> by_tensor;
  for (SharedPeaks& some : all) by_tensor[{some.tensor, some.grid}].push_back(&some);
  for (const auto& [tensor, strips] : by_tensor) {
    const Box grid = whole_box(tensor.second);
    std::vector<std::uint16_t> largest(volume(grid.extent));
    // The first round finds the largest, and the second gives it to the earlier strips too.
    for (int round = 0; round < 2; ++round) {
      for (SharedPeaks* strip : strips) {
        StridedBox(strip->blocks, grid, 1)
            .for_each_run([&](std::size_t at, std::size_t first, std::size_t count) {
              for (std::size_t i = 0; i < count; ++i) {
                largest[at + i] = strip->peaks[first + i] =
                    std::max(largest[at + i], strip->peaks[first + i]);
              }
            });
      }
    }
  }
}

QuantizedSource::QuantizedSource(Source& weights, QuantizingChoice choose, Coverage coverage,
                                 CallContext& context)
    : Viewing(weights),
      weights_(weights),
      choose_(std::move(choose)),
      coverage_(coverage),
      context_(context) {
  quantize_batch();
}

bool QuantizedSource::advance() {
  if (!weights_.advance()) return false;
  quantize_batch();
  return true;
}

void QuantizedSource::quantize_batch() {
  views.clear();
  computed_.clear();
  how_.clear();
  shared_.clear();
  const std::vector<ShardInfo>& given = weights_.shards();
  const Schema schema = Schema::of(given);
  std::vector<Part> parts;
  std::vector<QuantizedTensor> tensors;
  for (std::size_t shard = 0; shard < given.size(); ++shard) {
    std::optional<QuantizedTensor> tensor = choose_(given[shard]);
    if (!tensor) {
      views.add(weights_, shard, given[shard]);
      continue;
    }
    if (schema.find(tensor->scales.name)) {
      fail<MismatchError>(
          "tensor {} is to be quantized, but the weights have its scales {} already. Leave those "
          "out.",
          quote(given[shard].name), quote(tensor->scales.name));
    }
    parts.push_back({schema.find(checkpoint_name(given[shard].name)).value(), given[shard].box,
                     shard, false, parts.size()});
    how_.push_back(tensor->how);
    tensors.push_back(std::move(*tensor));
  }
  views.keep_ties();
  computed_.resize(views.shards().size());
  is_used_ = is_used_ || !parts.empty();
  allocate_peaks(parts, tensors);
  for (const Part& part : parts) add_views(part, tensors[part.partner].scales);
  find_peaks_of_parts({weights_, schema, how_, *peaks_}, parts, context_);
  if (coverage_ != Coverage::kWhole || shared_.empty()) return;
  if (is_one_pass()) require_whole_blocks(schema);
  std::vector<SharedPeaks> shared = shared_peaks();
  merge_peaks(shared);
  set_shared_peaks(shared);
}

// The rest of a block might come in a later batch, when this one is gone.
void QuantizedSource::require_whole_blocks(const Schema& schema) const {
  const TensorMap map(weights_, schema, Coverage::kPart);
  for (const auto& strip : shared_) {
    const std::string& name = peaks_->shards()[strip.first].name;
    if (!map.is_split(schema.find(name).value())) continue;
    fail<UnsupportedError>(
        "a shard of tensor {} ends inside a block that has one scale. Yield the tensor's shards "
        "together, as a list.",
        quote(name));
  }
}

void QuantizedSource::allocate_peaks(std::span<const Part> parts,
                                     std::span<const QuantizedTensor> tensors) {
  const auto bytes_for = [&](const Part& part) {
    return 2 * volume(how_[part.partner].touched_by(part.box).extent);
  };
  std::map<cuda::Device*, std::uint64_t> needed;
  for (const Part& part : parts) needed[device_of(weights_, part.shard)] += bytes_for(part);
  memory_.clear();
  std::map<cuda::Device*, std::uint8_t*> next;
  for (const auto& [device, bytes] : needed) {
    if (device == nullptr) {
      const auto zeros = std::make_shared<Buffer>(bytes);
      next[device] = zeros->data();
      memory_.push_back(zeros);
    } else {
      const std::shared_ptr<const cuda::Memory> memory = cuda::Queue(*device).allocate(bytes);
      next[device] = static_cast<std::uint8_t*>(cuda::pointer_to(memory->address));
      memory_.push_back(memory);
    }
  }
  peaks_ = std::make_unique<DeviceArrays>();
  for (const Part& part : parts) {
    cuda::Device* const device = device_of(weights_, part.shard);
    peaks_->add({checkpoint_name(weights_.shards()[part.shard].name), DType::kBF16,
                 tensors[part.partner].scales.shape, how_[part.partner].touched_by(part.box)},
                next[device], device);
    next[device] += bytes_for(part);
  }
}

void QuantizedSource::add_views(const Part& part, const TensorSpec& scales) {
  const ShardInfo& given = weights_.shards()[part.shard];
  const std::size_t slot = part.partner;
  const Quantizing& how = how_[slot];
  const Box& touched = peaks_->shards()[slot].box;
  TensorView peaks = peaks_->view(slot);
  for (Box& strip : shared_blocks(given, how)) shared_.emplace_back(slot, std::move(strip));

  views.add(weights_, part.shard, {given.name, DType::kF8E4M3, given.shape, given.box});
  computed_.emplace_back(Computed{slot, {how, touched, peaks.data}});

  const Box owned = how.owned_by(given.box);
  if (volume(owned.extent) != 0) {
    peaks.data = static_cast<std::uint8_t*>(peaks.data) + StridedBox(owned, touched, 2).start();
  }
  peaks.shape = owned.extent;
  views.add(*peaks_, slot, {scales.name, scales.dtype, scales.shape, owned});
  computed_.emplace_back(Computed{slot, {how}, std::move(peaks)});
}

std::vector<SharedPeaks> QuantizedSource::shared_peaks() const {
  std::vector<SharedPeaks> all;
  Buffer scratch;
  for (const auto& [slot, blocks] : shared_) {
    const ShardInfo& tensor = peaks_->shards()[slot];
    const Bytes peaks = peaks_->read(slot, blocks, scratch);
    all.push_back(
        {tensor.name, tensor.shape, blocks, std::vector<std::uint16_t>(peaks.size() / 2)});
    std::memcpy(all.back().peaks.data(), peaks.data(), peaks.size());
  }
  return all;
}

void QuantizedSource::set_shared_peaks(std::span<const SharedPeaks> merged) {
  for (std::size_t i = 0; i < shared_.size(); ++i) {
    const std::vector<std::uint16_t>& peaks = merged[i].peaks;
    peaks_->overwrite(shared_[i].first, shared_[i].second,
                      {reinterpret_cast<const std::uint8_t*>(peaks.data()), 2 * peaks.size()});
  }
}

Bytes QuantizedSource::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const std::optional<Computed>& computed = computed_[shard];
  if (!computed) return views.read(shard, box, scratch);
  const Quantizing& how = computed->cells.how;
  const std::size_t count = volume(box.extent);
  const std::size_t width = cell_bytes(shards()[shard].dtype);
  std::uint8_t* out = room_for(scratch, count * width);
  const Box blocks = computed->peaks ? box : how.touched_by(box);
  const LentBuffer for_peaks;
  const Bytes peaks = peaks_->read(computed->slot, blocks, *for_peaks);
  if (computed->peaks) {
    with_cell_type(width, [&]<typename Cell>(Cell) {
      for (std::size_t i = 0; i < count; ++i) {
        store(out, i,
              static_cast<Cell>(
                  kernels::stored_scale(load<std::uint16_t>(peaks.data(), i), how.format)));
      }
    });
  } else {
    const LentBuffer for_cells;
    const Bytes cells = read_as(weights_, views.origin(shard), box, DType::kBF16, *for_cells);
    kernels::quantize_cells(cells.data(), how.locate(box, blocks), peaks.data(), how.format, out);
  }
  return {out, count * width};
}

std::optional<Residence> QuantizedSource::residence(std::size_t shard) const {
  const std::optional<Computed>& computed = computed_[shard];
  if (!computed) return views.residence(shard);
  std::optional<Residence> found = computed->peaks ? peaks_->residence(computed->slot)
                                                   : residence_of(weights_, views.origin(shard));
  if (!found) return found;
  found->quantized = &computed->cells;
  if (computed->peaks) found->view = &*computed->peaks;
  return found;
}

}  // namespace sparsesync
