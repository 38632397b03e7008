#include "tensor/dtype.h"

#include <algorithm>
#include <array>

#include "base/bounds.h"
#include "base/fail.h"

namespace sparsesync {
namespace {

struct Traits {
  std::string_view name;
  int bits;
  bool sign_magnitude = false;
  int exponent_shift = 0;
  std::uint8_t exponent_mask = 0;
};

constexpr std::array<Traits, kDTypeCount> kTraits = {{
    {"BOOL", 8},
    {"U8", 8},
    {"I8", 8},
    {"U16", 16},
    {"I16", 16},
    {"U32", 32},
    {"I32", 32},
    {"U64", 64},
    {"I64", 64},
    {"F16", 16, true, 10, 0x1F},
    {"BF16", 16, true, 7, 0xFF},
    {"F32", 32, true, 23, 0xFF},
    {"F64", 64, true},
    {"C64", 64},
    {"F8_E4M3", 8, true, 3, 0x0F},
    {"F8_E5M2", 8, true, 2, 0x1F},
    {"F8_E4M3FNUZ", 8, true, 3, 0x0F},
    {"F8_E5M2FNUZ", 8, true, 2, 0x1F},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

const Traits& traits(DType dtype) {
  const auto code = static_cast<std::size_t>(dtype);
  if (code >= kTraits.size()) fail<std::invalid_argument>("{} is not a DType", code);
  return kTraits[code];
}

}  // namespace

std::string_view dtype_name(DType dtype) {
  return traits(dtype).name;
}

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t code = 0; code < kTraits.size(); ++code) {
    if (kTraits[code].name == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

CellFormat cell_format(DType dtype) {
  const Traits& of = traits(dtype);
  return {static_cast<std::size_t>(std::max(of.bits / 8, 1)), of.sign_magnitude, of.exponent_shift,
          of.exponent_mask};
}

int element_bits(DType dtype) {
  return traits(dtype).bits;
}

void require_valid_tensor(std::string_view name, DType dtype, const Shape& shape) {
  if (name.size() > limits::kNameBytes) {
    fail<UnsupportedError>("the name {} has {} bytes, above the limit of {}. Shorten it.",
                           quote(name), name.size(), limits::kNameBytes);
  }
  if (!is_utf8(name) || name == "__metadata__") {
    fail<UnsupportedError>("a checkpoint cannot hold a tensor named {}. Rename it.", quote(name));
  }
  if (shape.size() > limits::kRank) {
    fail<UnsupportedError>("tensor {} has {} dimensions, above the limit of {}. Reshape it.",
                           quote(name), shape.size(), limits::kRank);
  }
  // Zeros count as ones, so that no product of some of the sizes overflows.
  std::uint64_t elements = 1;
  for (const std::int64_t size : shape) {
    const auto factor = std::max<std::uint64_t>(static_cast<std::uint64_t>(size), 1);
    if (factor > limits::kTensorElements / elements) {
      fail<UnsupportedError>("tensor {} has the shape {}; the limit is 0 to 2^40 elements.",
                             quote(name), describe(shape));
    }
    elements *= factor;
  }
  if (volume(shape) * static_cast<std::uint64_t>(element_bits(dtype)) % 8 != 0) {
    fail<UnsupportedError>("tensor {} is {}, which does not end on a byte. Pad it.", quote(name),
                           describe(dtype, shape));
  }
}

Shape cell_shape(DType dtype, const Shape& shape) {
  const std::int64_t bits = element_bits(dtype);
  if (bits >= 8) return shape;
  const bool rows_end_on_bytes = !shape.empty() && shape.back() * bits % 8 == 0;
  Shape cells = rows_end_on_bytes ? shape : Shape{static_cast<std::int64_t>(volume(shape))};
  cells.back() = cells.back() * bits / 8;
  return cells;
}

std::uint64_t volume(const Shape& shape) {
  std::uint64_t product = 1;
  for (const std::int64_t size : shape) product *= static_cast<std::uint64_t>(size);
  return product;
}

std::uint64_t tensor_bytes(DType dtype, const Shape& shape) {
  return volume(shape) * static_cast<std::uint64_t>(element_bits(dtype)) / 8;
}

std::string describe(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string describe(DType dtype, const Shape& shape) {
  return fmt::format("{} {}", dtype_name(dtype), describe(shape));
}

}  // namespace sparsesync
