#include <gtest/gtest.h>
#include <numeric>

#include "kernels/cast.h"
#include "kernels/quantize.h"
#include "kernels/targets.h"
#include "sparsesync/delta.h"
#include "support/model.h"
#include "tensor/dtype.h"

namespace sparsesync::test {
namespace {

class Simd : public ::testing::Test {
 protected:
  void TearDown() override { kernels::force_simd_target(0); }

  template <typename Compute>
  static void expect_scalar_result_everywhere(Compute compute) {
    const std::vector<kernels::SimdTarget> targets = kernels::simd_targets();
    kernels::force_simd_target(targets.back().id);
    const auto scalar = compute(1);
    int threads = 0;
    for (const kernels::SimdTarget& target : targets) {
      kernels::force_simd_target(target.id);
      EXPECT_TRUE(compute(1) == scalar) << target.name;
      EXPECT_TRUE(compute(threads += 2) == scalar)
          << target.name << " on " << threads << " threads";
    }
  }
};

TEST_F(Simd, TheLastTargetIsScalarAndNotTheOnlyOne) {
  const std::vector<kernels::SimdTarget> targets = kernels::simd_targets();
  EXPECT_GE(targets.size(), 2);
  EXPECT_TRUE(targets.back().name == "Scalar" || targets.back().name == "SCALAR" ||
              targets.back().name == "Emu128" || targets.back().name == "EMU128")
      << targets.back().name;
}

TEST_F(Simd, EveryTargetAndThreadCountWritesAndReadsTheSameDelta) {
  Random random(1);
  Model old;
  for (std::size_t code = 0; code < kDTypeCount; ++code) {
    old.add("dtype" + std::to_string(code), static_cast<DType>(code), {37, 268}, random);
  }
  old.add("tiles", DType::kBF16, {701, 431}, random);
  for (const std::int64_t size : {1, 15, 63, 64, 65, 511, 512, 513, 2047, 4097, 16'385}) {
    old.add("tail" + std::to_string(size), DType::kBF16, {size}, random);
  }
  for (const double share : {0.001, 0.01, 0.4, 1.0}) {
    Model next = old;
    next.train(random, share);
    for (const Profile profile : {Profile::kSmallest, Profile::kSliceable}) {
      expect_scalar_result_everywhere([&](int threads) {
        Buffer delta = diff(*old.open(), *next.open(), {profile, threads});
        Model worker = old;
        sparsesync::apply(*worker.open(), delta, {threads});
        EXPECT_EQ(worker, next);
        return delta;
      });
    }
  }
}

TEST_F(Simd, EveryTargetQuantizesEveryValueAlike) {
  std::vector<std::uint16_t> values(1 << 16);
  std::iota(values.begin(), values.end(), 0);
  const auto* cells = reinterpret_cast<const std::uint8_t*>(values.data());
  const kernels::BlockGrid grid{3, 37, 29, 1, 5, 64, 1024};
  for (const auto rule : {kernels::ScaleRule::kBlock, kernels::ScaleRule::kChannel,
                          kernels::ScaleRule::kMicroscaling}) {
    expect_scalar_result_everywhere([&](int /*threads*/) {
      std::vector<std::uint16_t> peaks(std::size_t{22} * grid.pitch);
      kernels::raise_peaks(cells, grid, peaks.data());
      Buffer codes(values.size());
      kernels::quantize_cells(cells, grid, reinterpret_cast<const std::uint8_t*>(peaks.data()),
                              {rule}, codes.data());
      return std::pair(peaks, codes);
    });
  }
}

TEST_F(Simd, EveryTargetCastsAlike) {
  Random random(2);
  constexpr std::size_t kCells = 100'003;
  const Buffer cells = random_bytes(8 * kCells + 1, random);
  for (const DType from : {DType::kF32, DType::kF64, DType::kF16, DType::kBF16}) {
    for (const DType to : {DType::kBF16, DType::kF16}) {
      expect_scalar_result_everywhere([&](int /*threads*/) {
        Buffer out(2 * kCells);
        // Pieces of every length, so that many cells fall after the last whole vector.
        for (std::size_t first = 0, count = 1; first + count <= kCells; first += count++) {
          kernels::cast_cells(from, &cells[1 + first * cell_bytes(from)], count, to,
                              &out[2 * first]);
        }
        return out;
      });
    }
  }
}

}  // namespace
}  // namespace sparsesync::test
