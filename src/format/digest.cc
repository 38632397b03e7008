#include "format/digest.h"

#include <algorithm>

#include "base/thread_scratch.h"
#include "base/wire.h"
#include "format/table.h"
#include "tensor/dtype.h"

namespace sparsesync {

std::uint64_t tensor_digest(const Sum& sum) {
  return hash64({reinterpret_cast<const std::uint8_t*>(sum.lanes.data()), sizeof(sum.lanes)});
}

Hash128 model_digest(const Schema& schema, std::span<const std::uint64_t> digests) {
  Buffer text;
  put_schema(text, schema);
  for (const std::uint64_t digest : digests) put_fixed(text, digest);
  return hash128(text);
}

BoxSums::BoxSums(const TensorSpec& tensor, const Box& box)
    : cell_bytes_(cell_bytes(tensor.dtype)),
      where_(box, whole_box(cell_shape(tensor.dtype, tensor.shape)), 1) {}

Sum BoxSums::of_cells(Bytes cells) const {
  CachePrefetch ahead(cells);
  return of_cells(cells, ahead);
}

Sum BoxSums::of_cells(Bytes cells, CachePrefetch& ahead) const {
  Sum sum;
  where_.for_each_run([&](std::int64_t first, std::size_t packed, std::size_t count) {
    sum += kernels::sum_cells(cell_bytes_, cells.data() + packed * cell_bytes_, count,
                              static_cast<std::uint64_t>(first), ahead);
  });
  return sum;
}

Sum BoxSums::of_changes(const Changes& changes) const {
  if (changes.count == 0) return {};
  std::span<const std::uint32_t> positions = changes.positions();
  thread_local auto& offsets = make_thread_scratch<std::vector<std::int64_t>>();
  thread_local auto& spread = make_thread_scratch<std::vector<std::uint32_t>>();
  if (!is_range()) {
    where_.offsets_of(positions, offsets);
    spread.resize(offsets.size());
    std::ranges::transform(offsets, spread.begin(), [&](std::int64_t offset) {
      return static_cast<std::uint32_t>(offset - where_.start());
    });
    positions = spread;
  }
  return kernels::sum_changes(cell_bytes_, positions, changes.old_bits.data(),
                              changes.new_bits.data(), static_cast<std::uint64_t>(where_.start()));
}

Sum BoxSums::of_strip(const std::uint8_t* cells, std::size_t first, std::size_t count,
                      CachePrefetch& ahead) const {
  return kernels::sum_cells(cell_bytes_, cells, count,
                            static_cast<std::uint64_t>(where_.start()) + first, ahead);
}

}  // namespace sparsesync
