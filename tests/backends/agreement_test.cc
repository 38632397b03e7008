#include "support/drawing.h"
#include "support/placed_stream.h"
#include "support/scattered.h"
#include "support/thread_group.h"

// Seeded random cases, in which the CUDA back end must give the host's very bytes.
namespace sparsesync::test {
namespace {

TEST(Agreement, OnAnyShapesStridesAndShards) {
  expect_holds(120, [] {
    Random random(draw(0, 1'000'000));
    emulator::reseed(random());
    const DType dtype = draw_dtype();
    Model old;
    old.add("w", dtype, draw_shape(dtype), random);
    Model next = old;
    change(next["w"].bytes, cell_bytes(dtype), random);
    Scattered sender_old(old["w"], random, true);
    Scattered sender_new(next["w"], random, true);
    Scattered receiver(old["w"], random, true);
    const DiffOptions options{static_cast<Profile>(draw(0, 1)), static_cast<int>(draw(1, 2))};
    const Buffer delta = diff(*sender_old.open(), *sender_new.open(), options);

    const Placed before(sender_old.shards(), *rc::gen::element(kOnHost, kOnDevice, Where(1)));
    const Placed after(sender_new.shards(), kOnDevice);
    Placed patched(receiver.shards(), kOnDevice);
    RC_ASSERT(digest(*after.target()) == digest(*next.open()));
    RC_ASSERT_FALSE(diff(*before.target(), *after.target(), options) != delta);
    sparsesync::apply(*patched.target(), delta);
    patched.pull();
    RC_ASSERT(receiver.holds(next["w"].bytes));
  });
}

TEST(Agreement, OnQuantizingAnyShapesStridesAndShards) {
  expect_holds(40, [] {
    Random random(draw(0, 1'000'000));
    emulator::reseed(random());
    const PublisherOptions options{.snapshot = SnapshotPlace::kDevice,
                                   .quantize = static_cast<Quantization>(draw(0, 3))};
    const std::int64_t columns =
        options.quantize == Quantization::kMxfp8 ? 32 * draw(1, 12) : draw(1, 400);
    const std::string name = "layers.0.up_proj.weight";
    Model model;
    model.add(name, *rc::gen::element(DType::kBF16, DType::kF16, DType::kF32),
              {draw(1, 400), columns}, random);
    const auto publish = [&](Source& weights, std::shared_ptr<Store> store,
                             std::shared_ptr<Group> group) {
      PublisherOptions mine = options;
      mine.group = std::move(group);
      return Publisher(std::move(store), mine).publish(weights).digest;
    };
    const auto new_store = [&] { return open_store("memory://" + std::to_string(random())); };
    const std::string wanted = publish(*model.open(), new_store(), nullptr);

    Scattered scattered(model[name], random, true);
    std::vector<Shard> shards = scattered.shards();
    for (Shard& shard : shards) shard.name = name;
    RC_ASSERT(publish(*Placed(shards, kOnDevice).target(), new_store(), nullptr) == wanted);
    const std::shared_ptr<Store> store = new_store();
    run_ranks(3, [&](const std::shared_ptr<Group>& group) {
      std::vector<Shard> mine;
      for (auto i = static_cast<std::size_t>(group->rank()); i < shards.size(); i += 3)
        mine.push_back(shards[i]);
      EXPECT_EQ(publish(*open_arrays(mine), store, group), wanted);
    });
  });
}

// Exponents are clustered, and each has a rate of change of its own, so that there are many classes
// and some list the cells that did not change.
void fill_classed(DType dtype, Buffer& old, Buffer& next, Random& random) {
  const CellFormat format = cell_format(dtype);
  const std::uint64_t top = draw(0, format.exponent_mask);
  const std::uint64_t per_mille = *rc::gen::element(1, 10, 60, 200);
  const std::uint64_t widest_step = *rc::gen::element(1, 3, 7, 8 * static_cast<int>(format.bytes));
  for (std::size_t at = 0; at < old.size(); at += format.bytes) {
    const std::uint64_t depth = std::min<std::uint64_t>(std::countr_zero(random() | 1 << 20), top);
    std::uint64_t cell = random() & ~(std::uint64_t{format.exponent_mask} << format.exponent_shift);
    cell |= (top - depth) << format.exponent_shift;
    std::memcpy(&old[at], &cell, format.bytes);
    if (random() % 2000 < per_mille << depth) {
      const std::uint64_t size =
          1 + (random() % 8 < depth ? random() >> (63 - random() % widest_step) : 0);
      cell += random() % 2 == 0 ? size : 0 - size;
    }
    std::memcpy(&next[at], &cell, format.bytes);
  }
}

TEST(Agreement, OnChunksOfManyClassesWhichNeverLeaveTheDevice) {
  int stayed = 0;
  expect_holds(150, [&] {
    Random random(draw(0, 1'000'000));
    const DType dtype =
        *rc::gen::element(DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3, DType::kF8E5M2);
    Model old;
    old.add("w", dtype, {draw(0, 14) == 0 ? draw(131'000, 131'100) : draw(1, 9000)}, random);
    Model next = old;
    fill_classed(dtype, old["w"].bytes, next["w"].bytes, random);
    const DiffOptions options{static_cast<Profile>(draw(0, 3) == 0)};
    const Buffer delta = diff(*old.open(), *next.open(), options);

    Placed before(old, kOnDevice);
    const Placed after(next, kOnDevice);
    const std::uint64_t bus_bytes = emulator::counts().bus_bytes;
    RC_ASSERT_FALSE(diff(*before.target(), *after.target(), options) != delta);
    sparsesync::apply(*before.target(), delta);
    stayed += emulator::counts().bus_bytes - bus_bytes < old["w"].bytes.size() ? 1 : 0;
    before.pull();
    RC_ASSERT_FALSE(old != next);
  });
  EXPECT_GT(stayed, 100);
}

TEST(Agreement, OnCastsOfAnyBits) {
  Random random(1);
  for (const DType from : {DType::kF32, DType::kF64, DType::kBF16, DType::kF16}) {
    const std::size_t width = cell_bytes(from);
    Model model;
    model.add("w", from, {(1 << 16) + 3}, random);
    // Every sign, exponent and top of a mantissa, over ties, near ties and random bits.
    Buffer& cells = model["w"].bytes;
    for (std::size_t cell = 0; cell < 1 << 16; ++cell) {
      const std::uint64_t low =
          std::array<std::uint64_t, 5>{0, 0x8000, 0x1000, 1, random()}[cell % 5];
      std::memcpy(&cells[cell * width], &low, width);
      store(&cells[(cell + 1) * width - 2], 0, static_cast<std::uint16_t>(cell));
    }
    const Placed placed(model, kOnDevice);
    for (const DType to : {DType::kBF16, DType::kF16}) {
      EXPECT_EQ(digest(*placed.target(), {.dtype = to}), digest(*model.open(), {.dtype = to}))
          << dtype_name(from) << " to " << dtype_name(to);
    }
  }
}

}  // namespace
}  // namespace sparsesync::test
