#include "codec/chunk.h"
#include "sparsesync/delta.h"
#include "support/drawing.h"
#include "support/scattered.h"

namespace sparsesync::test {
namespace {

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
    CachePrefetch ahead(old);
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

TEST(Property, AnyShapesStridesAndShardsRoundTrip) {
  expect_holds(300, [] {
    Random random(draw(0, 1'000'000));
    const DType dtype = draw_dtype();
    const Shape shape = draw_shape(dtype);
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
