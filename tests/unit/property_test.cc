#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <numeric>

#include "codec/chunk.h"
#include "sparsesync/delta.h"
#include "support/model.h"
#include "tensor/box.h"

namespace sparsesync::test {
namespace {

template <typename Property>
void expect_holds(int cases, Property property) {
  const rc::detail::TestResult result = rc::detail::checkTestable(
      property, rc::detail::TestMetadata(), rc::detail::TestParams{.seed = 1, .maxSuccess = cases});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

std::int64_t draw(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

DType draw_dtype() {
  return static_cast<DType>(draw(0, kDTypeCount - 1));
}

// Changes cells in one of several ways, from a single step to any bits at all.
void change(Buffer& cells, std::size_t width, Random& random) {
  const std::int64_t manner = draw(0, 3);
  const auto per_mille = static_cast<std::uint64_t>(*rc::gen::element(1, 10, 400, 870, 880, 1000));
  for (std::size_t at = 0; at < cells.size(); at += width) {
    if (random() % 1000 >= per_mille) continue;
    if (manner == 0) cells[at] += random() % 2 == 0 ? 1 : 255;
    if (manner == 1) cells[at + width - 1] ^= 0x80;
    if (manner == 2) cells[at + random() % width] ^= 1 << (random() % 8);
    for (std::size_t byte = 0; manner == 3 && byte < width; ++byte) cells[at + byte] = random();
  }
}

TEST(Property, AnyPairOfChunksRoundTripsInNoMoreThanItsOwnBytesAndOne) {
  std::set<Route> routes;
  expect_holds(1500, [&] {
    Random random(draw(0, 1'000'000));
    const DType dtype = draw_dtype();
    const std::size_t width = cell_bytes(dtype);
    const auto cells = static_cast<std::size_t>(draw(0, 49) == 0 ? 1 << 17 : draw(1, 5000));
    Buffer old = random_bytes(cells * width, random);
    const auto mask = static_cast<std::uint8_t>(*rc::gen::element(0xFF, 0x83, 0x80, 0));
    for (std::uint8_t& byte : old) byte &= mask;
    Buffer next = old;
    change(next, width, random);
    RC_PRE(next != old);

    ChangeScan scan;
    ReadAhead ahead(old);
    scan.start(scan_format(dtype, static_cast<Profile>(draw(0, 1))), old);
    for (std::size_t at = 0; at < cells; at += ChangeScan::kStripCells)
      scan.add_strip(&next[at * width], ahead);
    const Buffer payload = encode_chunk(scan, next, ahead);
    RC_ASSERT(payload.size() <= next.size() + 1);
    routes.insert(route_of(payload));

    DecodedChunk decoded;
    decode_chunk(dtype, payload, old, ahead, decoded);
    if (decoded.is_sparse) {
      decoded.changes.apply_to(old.data(), width);
    } else {
      std::copy_n(decoded.changes.new_bits.begin(), old.size(), old.begin());
    }
    RC_ASSERT_FALSE(old != next);
  });
  EXPECT_EQ(routes.size(), 4);
}

// A tensor cut into blocks, each of them permuted, stepped, reversed and unaligned in its memory.
class Scattered {
 public:
  Scattered(const Tensor& tensor, Random& random) : tensor_(tensor), random_(random) {
    cut(whole_box(cell_shape(tensor.dtype, tensor.shape)), element_bits(tensor.dtype) < 8 ? 0 : 2);
    memories_ = holding(tensor.bytes);
  }

  std::shared_ptr<Target> open() {
    std::vector<Shard> shards;
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      const Block& block = blocks_[i];
      shards.push_back(
          {"w",
           {&memories_[i][block.start], tensor_.dtype, block.box.extent, block.strides},
           tensor_.shape,
           block.box.offset});
    }
    return open_arrays(shards);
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
    Block block{box, box.extent, random_() % 8};
    std::vector<std::size_t> order(box.extent.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (random_() % 2 == 0) std::shuffle(order.begin(), order.end(), random_);
    auto span = static_cast<std::int64_t>(cell_bytes(tensor_.dtype));
    for (const std::size_t d : order) {
      if (random_() % 4 == 0) span += static_cast<std::int64_t>(random_() % 5);
      const bool is_reversed = random_() % 4 == 0 && box.extent[d] > 0;
      block.strides[d] = is_reversed ? -span : span;
      if (is_reversed) block.start += static_cast<std::size_t>(span * (box.extent[d] - 1));
      span *= std::max<std::int64_t>(box.extent[d], 1);
    }
    block.bytes = static_cast<std::size_t>(span) + 16;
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
  std::vector<Block> blocks_;
  std::vector<Buffer> memories_;
};

TEST(Property, AnyShapesStridesAndShardsRoundTrip) {
  expect_holds(300, [] {
    Random random(draw(0, 1'000'000));
    const DType dtype = draw_dtype();
    Shape shape(static_cast<std::size_t>(draw(0, 4)));
    for (std::int64_t& size : shape) size = draw(0, 9);
    if (draw(0, 19) == 0)
      shape = *rc::gen::element(Shape{300'000}, Shape{530, 511}, Shape{2, 3, 50'000});
    if (element_bits(dtype) < 8) shape.push_back(4);
    Model old;
    old.add("w", dtype, shape, random);
    old["w"].bytes = random_bytes(old["w"].bytes.size(), random);
    Model next = old;
    change(next["w"].bytes, cell_bytes(dtype), random);

    Scattered sender_old(old["w"], random);
    Scattered sender_new(next["w"], random);
    Scattered receiver(old["w"], random);
    RC_ASSERT(digest(*sender_new.open()) == digest(*next.open()));
    const int threads = static_cast<int>(draw(1, 3));
    const Buffer delta =
        diff(*sender_old.open(), *sender_new.open(), {static_cast<Profile>(draw(0, 1)), threads});
    sparsesync::apply(*receiver.open(), delta, {threads});
    RC_ASSERT(receiver.holds(next["w"].bytes));
  });
}

}  // namespace
}  // namespace sparsesync::test
