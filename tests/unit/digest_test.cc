#include "format/digest.h"

#include <gtest/gtest.h>

#include <set>

#include "sparsesync/delta.h"
#include "support/expect.h"
#include "support/model.h"

namespace sparsesync::test {
namespace {

// Errors in two cells that would cancel under a weak sum.
template <typename Cell>
void expect_pairs_never_cancel(Random& random) {
  constexpr std::size_t kCells = 1 << 13;
  constexpr Cell kSign = Cell{1} << (8 * sizeof(Cell) - 1);
  const Buffer original = random_bytes(kCells * sizeof(Cell), random);
  Buffer cells = original;
  const auto sum = [&] {
    kernels::CachePrefetch ahead(cells);
    return kernels::sum_cells(sizeof(Cell), cells.data(), kCells, 0, ahead).lanes;
  };
  std::set seen{sum()};
  for (std::size_t distance = 1; distance < kCells; distance *= 2) {
    for (std::size_t trial = 0; trial < 20; ++trial) {
      const std::size_t i = trial * (kCells / 2 / 20);
      const auto a = load<Cell>(original.data(), i);
      const auto b = load<Cell>(original.data(), i + distance);
      const std::set<std::pair<Cell, Cell>> errors = {{b, a},
                                                      {a + 1, b - 1},
                                                      {a - 1, b + 1},
                                                      {a ^ kSign, b ^ kSign},
                                                      {a + kSign / 2, b - kSign / 2}};
      for (const auto& [first, second] : errors) {
        if (first == a) continue;
        store(cells.data(), i, first);
        store(cells.data(), i + distance, second);
        EXPECT_TRUE(seen.insert(sum()).second)
            << sizeof(Cell) << " bytes, " << distance << " apart";
      }
      cells = original;
    }
  }
}

TEST(Digest, SwapsOppositeStepsAndSignFlipsShowInCellsOfEveryWidth) {
  Random random(1);
  for (const std::size_t width : {1, 2, 4, 8}) {
    with_cell_type(width, [&]<typename Cell>(Cell) { expect_pairs_never_cancel<Cell>(random); });
  }
}

TEST(Digest, EveryBitOfEveryDTypeCounts) {
  Random random(2);
  std::set<std::string> seen;
  for (std::size_t code = 0; code < kDTypeCount; ++code) {
    Model model;
    model.add("w", static_cast<DType>(code), {4}, random);
    for (std::size_t bit = 0; bit < 8 * model["w"].bytes.size(); ++bit) {
      model["w"].bytes[bit / 8] ^= 1 << (bit % 8);
      EXPECT_TRUE(seen.insert(digest(*model.open())).second);
    }
  }
}

TEST(Digest, NamesDTypesAndShapesCountEvenWhenAllBitsAreZero) {
  std::set<std::string> seen;
  Buffer zeros(24);
  for (const Shard& shard : {Shard{"a", {zeros.data(), DType::kBF16, {3, 4}}},
                             Shard{"b", {zeros.data(), DType::kBF16, {3, 4}}},
                             Shard{"a", {zeros.data(), DType::kF16, {3, 4}}},
                             Shard{"a", {zeros.data(), DType::kBF16, {4, 3}}},
                             Shard{"a", {zeros.data(), DType::kBF16, {12}}}}) {
    EXPECT_TRUE(seen.insert(digest(*open_arrays({shard}))).second);
  }
}

TEST(Digest, GapsOverlapsAndUnequalReplicasAreErrorsThatNameTheTensor) {
  Buffer zeros(8);
  Buffer ones(8, 1);
  const auto piece = [](Buffer& bytes, std::int64_t offset, std::int64_t size) {
    return Shard{"w", {bytes.data(), DType::kU8, {size}}, Shape{8}, {offset}};
  };
  EXPECT_FAILS(MismatchError, "'w'",
               digest(*open_arrays({piece(zeros, 0, 4), piece(zeros, 5, 3)})));
  EXPECT_FAILS(MismatchError, "'w'",
               digest(*open_arrays({piece(zeros, 0, 5), piece(zeros, 3, 3)})));
  EXPECT_FAILS(MismatchError, "'w'", digest(*open_arrays({piece(zeros, 0, 8), piece(ones, 0, 8)})));
  EXPECT_EQ(digest(*open_arrays({piece(ones, 0, 8), piece(ones, 0, 8)})),
            digest(*open_arrays({piece(ones, 0, 8)})));
}

}  // namespace
}  // namespace sparsesync::test
