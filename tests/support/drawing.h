#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "support/model.h"
#include "tensor/dtype.h"

// Seeded random cases for property tests.
namespace sparsesync::test {

template <typename Property>
void expect_holds(int cases, Property property) {
  const rc::detail::TestResult result = rc::detail::checkTestable(
      property, rc::detail::TestMetadata(), rc::detail::TestParams{.seed = 1, .maxSuccess = cases});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

inline std::int64_t draw(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

inline DType draw_dtype() {
  return static_cast<DType>(draw(0, kDTypeCount - 1));
}

// Changes cells in one of several ways, from a single step to any bits at all.
inline void change(Buffer& cells, std::size_t width, Random& random) {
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

inline Shape draw_shape(DType dtype) {
  Shape shape(static_cast<std::size_t>(draw(0, 4)));
  for (std::int64_t& size : shape) size = draw(0, 9);
  if (draw(0, 19) == 0)
    shape = *rc::gen::element(Shape{300'000}, Shape{530, 511}, Shape{2, 3, 50'000});
  if (element_bits(dtype) < 8) shape.push_back(4);
  return shape;
}

}  // namespace sparsesync::test
