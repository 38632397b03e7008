#include <gtest/gtest.h>

#include "base/raw.h"
#include "format/frame.h"
#include "kernels/cast.h"
#include "sparsesync/delta.h"
#include "support/model.h"
#include "tensor/dtype.h"

namespace sparsesync::test {
namespace {

struct Committed {
  DType dtype;
  float step;  // Relative to the weights.
  std::size_t smallest_bytes;
  std::size_t sliceable_bytes;
};

// A change to the codec shows here, whether it gains or loses. The sizes leave out the schema, and
// no chunk goes whole, since other releases of zstd would give other bytes for those.
constexpr std::array<Committed, 12> kCommitted = {{
    {DType::kBF16, 0x1p-21F, 419, 526},
    {DType::kBF16, 0x1p-16F, 4447, 6168},
    {DType::kBF16, 0x1p-12F, 29615, 40096},
    {DType::kBF16, 0x1p-8F, 136545, 172266},
    {DType::kBF16, 0x1p-4F, 350530, 387922},
    {DType::kF16, 0x1p-19F, 4299, 5961},
    {DType::kF16, 0x1p-16F, 18758, 25635},
    {DType::kF16, 0x1p-6F, 384841, 425433},
    {DType::kF8E5M2, 0x1p-16F, 415, 487},
    {DType::kF8E5M2, 0x1p-10F, 7204, 9892},
    {DType::kF32, 0x1p-27F, 24458, 44404},
    {DType::kF32, 0x1p-16F, 533932, 575801},
}};

constexpr std::int64_t kMatrixRows = 700;
constexpr std::int64_t kMatrixColumns = 576;

// With more bits than FP16 has, and the same ones on every machine.
std::vector<float> bell(Random& random) {
  std::vector<float> values(kMatrixRows * kMatrixColumns);
  for (float& value : values) {
    std::int64_t sum = -(std::int64_t{1} << 31);
    for (int part = 0; part < 4; ++part) sum += static_cast<std::int64_t>(random() >> 34);
    value = static_cast<float>(sum) * 0x1p-32F;
  }
  return values;
}

Model served_as(DType dtype, const std::vector<float>& master) {
  const Bytes wide(reinterpret_cast<const std::uint8_t*>(master.data()), 4 * master.size());
  Buffer cells(wide.begin(), wide.end());
  if (dtype != DType::kF32) {
    const DType half = dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
    kernels::cast_cells(DType::kF32, wide.data(), master.size(), half, cells.data());
  }
  // E5M2 is the top byte of FP16.
  for (std::size_t i = 0; dtype == DType::kF8E5M2 && i < master.size(); ++i) {
    cells[i] = cells[2 * i + 1];
  }
  cells.resize(master.size() * cell_bytes(dtype));
  Model model;
  model.tensors()["w"] = {dtype, {kMatrixRows, kMatrixColumns}, std::move(cells)};
  return model;
}

TEST(Size, SeededStepsTakeTheCommittedBytes) {
  Random random(1);
  const std::vector<float> master = bell(random);
  const std::vector<float> update = bell(random);
  for (const Committed& committed : kCommitted) {
    std::vector<float> moved = master;
    // The product is exact, so a fused multiply-add gives the same sum.
    for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += committed.step * update[i];
    Model old = served_as(committed.dtype, master);
    Model next = served_as(committed.dtype, moved);
    const auto bytes_of_profile = [&](Profile profile) {
      const Buffer delta = diff(*old.open(), *next.open(), {profile});
      Model worker = old;
      sparsesync::apply(*worker.open(), delta);
      EXPECT_EQ(worker, next);
      return delta.size() - frame_bytes(delta);
    };
    EXPECT_EQ(
        std::pair(bytes_of_profile(Profile::kSmallest), bytes_of_profile(Profile::kSliceable)),
        std::pair(committed.smallest_bytes, committed.sliceable_bytes))
        << dtype_name(committed.dtype) << " with a step of 2^" << std::ilogb(committed.step);
  }
}

}  // namespace
}  // namespace sparsesync::test
