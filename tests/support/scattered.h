#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>

#include "support/model.h"
#include "tensor/box.h"
#include "tensor/dtype.h"

namespace sparsesync::test {

// A tensor cut into blocks, each of them permuted, stepped, and reversed in its memory.
class Scattered {
 public:
  Scattered(const Tensor& tensor, Random& random, bool is_aligned = false)
      : tensor_(tensor), random_(random), unit_(is_aligned ? cell_bytes(tensor.dtype) : 1) {
    cut(whole_box(cell_shape(tensor.dtype, tensor.shape)), element_bits(tensor.dtype) < 8 ? 0 : 2);
    memories_ = holding(tensor.bytes);
  }

  std::shared_ptr<Target> open() { return open_arrays(shards()); }

  std::vector<Shard> shards() {
    std::vector<Shard> all;
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      const Block& block = blocks_[i];
      all.push_back({"w",
                     {&memories_[i][block.start], tensor_.dtype, block.box.extent, block.strides},
                     tensor_.shape,
                     block.box.offset});
    }
    return all;
  }

  // Also that the bytes between the cells are as they were.
  [[nodiscard]] bool holds(const Buffer& cells) const { return memories_ == holding(cells); }

 private:
  struct Block {
    Box box;
    Shape strides;
    std::size_t start = 0;
    std::size_t bytes = 0;
  };

  void cut(const Box& box, int cuts) {
    if (cuts == 0 || box.extent.empty() || random_() % 3 == 0) return place(box);
    const std::size_t d = random_() % box.extent.size();
    Box first = box;
    Box second = box;
    first.extent[d] = static_cast<std::int64_t>(random_() % (box.extent[d] + 1));
    second.offset[d] += first.extent[d];
    second.extent[d] -= first.extent[d];
    cut(second, cuts - 1);
    cut(first, cuts - 1);
  }

  void place(const Box& box) {
    Block block{box, box.extent, random_() % 8 * unit_};
    std::vector<std::size_t> order(box.extent.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (random_() % 2 == 0) std::shuffle(order.begin(), order.end(), random_);
    auto span = static_cast<std::int64_t>(cell_bytes(tensor_.dtype));
    for (const std::size_t d : order) {
      if (random_() % 4 == 0) span += static_cast<std::int64_t>(random_() % 5 * unit_);
      const bool is_reversed = random_() % 4 == 0 && box.extent[d] > 0;
      block.strides[d] = is_reversed ? -span : span;
      if (is_reversed) block.start += static_cast<std::size_t>(span * (box.extent[d] - 1));
      span *= std::max<std::int64_t>(box.extent[d], 1);
    }
    block.bytes = static_cast<std::size_t>(span) + 16 * unit_;
    blocks_.push_back(block);
  }

  [[nodiscard]] std::vector<Buffer> holding(const Buffer& cells) const {
    const Shape shape = cell_shape(tensor_.dtype, tensor_.shape);
    const std::size_t width = cell_bytes(tensor_.dtype);
    const Shape plain = row_major_strides(shape, width);
    std::vector<Buffer> memories;
    for (const Block& block : blocks_) {
      std::uint8_t* memory = memories.emplace_back(block.bytes, 0xA5).data() + block.start;
      const auto count = static_cast<std::int64_t>(volume(block.box.extent));
      for (std::int64_t cell = 0; cell < count; ++cell) {
        std::int64_t from = 0;
        std::int64_t to = 0;
        for (std::int64_t d = 0, rest = cell; d < std::ssize(shape);
             rest /= block.box.extent[d++]) {
          from += (block.box.offset[d] + rest % block.box.extent[d]) * plain[d];
          to += rest % block.box.extent[d] * block.strides[d];
        }
        std::memcpy(memory + to, cells.data() + from, width);
      }
    }
    return memories;
  }

  Tensor tensor_;
  Random& random_;
  std::size_t unit_;  // Of every offset and stride.
  std::vector<Block> blocks_;
  std::vector<Buffer> memories_;
};

}  // namespace sparsesync::test
