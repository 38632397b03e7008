#include "sparsesync/delta.h"

#include <gtest/gtest.h>

#include "base/hash.h"
#include "base/memory.h"
#include "format/frame.h"
#include "ranks/totals.h"
#include "support/expect.h"
#include "support/model.h"
#include "support/thread_group.h"

namespace sparsesync::test {
namespace {

class Delta : public ::testing::Test {
 protected:
  void SetUp() override {
    next.train(random, 0.05, "d");
    next["steps"].bytes[0] ^= 1;
    delta = diff(*old.open(), *next.open());
  }

  Random random{1};
  Model old = Model::typical(0, 8);
  Model next = old;
  Model worker = old;
  Buffer delta;
};

TEST_F(Delta, AnyFlippedBitIsAClearErrorAndChangesNothing) {
  const std::shared_ptr<Target> target = worker.open();
  for (std::size_t bit = 0; bit < 8 * delta.size(); ++bit) {
    delta[bit / 8] ^= 1 << (bit % 8);
    EXPECT_FAILS(CorruptError, "damaged", sparsesync::apply(*target, delta)) << "bit " << bit;
    delta[bit / 8] ^= 1 << (bit % 8);
  }
  EXPECT_EQ(worker, old);
  sparsesync::apply(*target, delta);
  EXPECT_EQ(worker, next);
}

TEST_F(Delta, ACutAtAnyLengthOrAnExtraByteIsAClearErrorAndChangesNothing) {
  for (std::size_t length = 0; length < delta.size(); ++length) {
    const Buffer cut(delta.data(), delta.data() + length);
    EXPECT_FAILS(CorruptError, "damaged", sparsesync::apply(*worker.open(), cut))
        << "length " << length;
  }
  delta.push_back(0);
  EXPECT_FAILS(CorruptError, "extra bytes", sparsesync::apply(*worker.open(), delta));
  EXPECT_EQ(worker, old);
}

TEST_F(Delta, AWrongBaseChangesNothingEvenWhereNoChunkTouchesIt) {
  for (auto& entry : worker.tensors()) {
    entry.second.bytes.back() ^= 0x80;
    const Model before = worker;
    EXPECT_FAILS(MismatchError, "wrong base", sparsesync::apply(*worker.open(), delta))
        << entry.first;
    EXPECT_EQ(worker, before);
    entry.second.bytes.back() ^= 0x80;
  }
}

TEST_F(Delta, ASecondApplySaysSo) {
  sparsesync::apply(*worker.open(), delta);
  EXPECT_FAILS(MismatchError, "already", sparsesync::apply(*worker.open(), delta));
  EXPECT_EQ(worker, next);
}

TEST_F(Delta, AWrongShapeInTheLastTensorChangesNothing) {
  worker["steps"].shape = {1};
  const Model before = worker;
  EXPECT_FAILS(MismatchError, "'steps' is I64 [1]", sparsesync::apply(*worker.open(), delta));
  EXPECT_EQ(worker, before);
}

TEST_F(Delta, ALaterFormatVersionAsksForAnUpgrade) {
  const std::size_t checked = frame_bytes(delta) - 8;
  ++delta[4];
  store(&delta[checked], 0, hash64(Bytes(delta).first(checked)));
  EXPECT_FAILS(UnsupportedError, "Upgrade", sparsesync::apply(*worker.open(), delta));
}

TEST_F(Delta, ATimeoutOrAStopEndsTheCallAndChangesNothing) {
  EXPECT_FAILS(TimeoutError, "timed out",
               sparsesync::apply(*worker.open(), delta, {1, {Seconds(0)}}));
  const std::stop_source source;
  source.request_stop();
  EXPECT_FAILS(TimeoutError, "stopped",
               sparsesync::apply(*worker.open(), delta, {1, {.stop = source.get_token()}}));
  EXPECT_EQ(worker, old);
}

TEST_F(Delta, ManyWritersMakeOneDeltaAndTheirNumberMayChange) {
  worker = old = Model::typical(0, 600);
  const Schema schema = Schema::of(old.open()->shards());
  for (const int ranks : {3, 1, 5}) {
    next = old;
    next.train(random);
    std::vector<Buffer> written(static_cast<std::size_t>(ranks));
    Table table;
    run_ranks(ranks, [&](const std::shared_ptr<Group>& group) {
      GroupCall call(1, Deadline(), group);
      const std::shared_ptr<Target> old_shards = old.open();
      const TensorMap layout(*old_shards, schema);
      const EncodeResult encoded = encode_together(
          *open_arrays(columns_of(next, *group)),
          {.expected = {&schema}, .old = &layout, .bucket_bytes = 1024},
          [&](const Buffer& bucket) { put_bytes(written[group->rank()], bucket); }, call);
      if (group->rank() == 0) table = encoded.table;
    });
    EXPECT_EQ(table.buckets.back().writer, ranks - 1);
    Buffer file = make_schema_frame(schema);
    for (const Buffer& buckets : written) put_bytes(file, buckets);
    put_bytes(file, make_table_frame(table));
    sparsesync::apply(*worker.open(), file);
    EXPECT_EQ(worker, next);
    old = next;
  }
}

TEST(UnevenChunk, RoundTripsWhetherItsStartOrItsEndIsAllChanged) {
  Random random(2);
  Model old;
  old.add("w", DType::kBF16, {100'000}, random);
  for (const auto& [first, end] : {std::pair(0, 5000), {0, 95'000}, {5000, 100'000}}) {
    Model next = old;
    for (std::ptrdiff_t cell = first; cell < end; ++cell) next["w"].bytes[2 * cell] ^= 1;
    const Buffer delta = diff(*old.open(), *next.open());
    EXPECT_LT(delta.size(), end - first);
    Model worker = old;
    sparsesync::apply(*worker.open(), delta);
    EXPECT_EQ(worker, next);
  }
}

// Untouched pages cost no memory.
TEST(HugeTensor, ChangesLandOnBothSidesOfTwoToThe31And32) {
  constexpr std::int64_t kTwoTo31 = std::int64_t{1} << 31;
  constexpr std::int64_t kCells = 2 * kTwoTo31 + 4096;
  const std::vector<std::int64_t> places = {
      0, kTwoTo31 - 1, kTwoTo31, 2 * kTwoTo31 - 1, 2 * kTwoTo31, kCells - 1};
  const std::shared_ptr<std::uint8_t> old = allocate_pages(kCells);
  const std::shared_ptr<std::uint8_t> next = allocate_pages(kCells);
  for (std::size_t i = 0; i < places.size(); ++i) next.get()[places[i]] = 1 + i;
  const auto open = [](std::uint8_t* cells) {
    return open_arrays({{"w", {cells, DType::kU8, {kCells}}}});
  };

  const Buffer delta = diff(*open(old.get()), *open(next.get()), {.threads = 2});
  EXPECT_LT(delta.size(), 400);
  sparsesync::apply(*open(old.get()), delta, {2});
  for (std::size_t i = 0; i < places.size(); ++i) EXPECT_EQ(old.get()[places[i]], 1 + i);
  EXPECT_EQ(std::memcmp(old.get(), next.get(), kCells), 0);
}

}  // namespace
}  // namespace sparsesync::test
