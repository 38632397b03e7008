#include "support/placed.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "tensor/arrays.h"
#include "tensor/dtype.h"

namespace sparsesync::test {

void use_emulator() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the first call comes before any thread reads it.
  [[maybe_unused]] static const int once = ::setenv("SPARSESYNC_BACKEND", "emulated", 1);
  // A call into it keeps the linker from dropping it.
  emulator::counts();
}

Placed::Placed(std::vector<Shard> shards, Where where) {
  if (!where) {
    for (const Shard& shard : shards) shards_.push_back({shard});
    target_ = open_arrays(std::move(shards));
    return;
  }
  use_emulator();
  const Arrays arrays(shards);
  std::vector<Span> reaches;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const TensorView& view = arrays.view(i);
    if (volume(view.shape) == 0) continue;
    auto* first = static_cast<std::uint8_t*>(view.data);
    Span& span = reaches.emplace_back(Span{first, first + cell_bytes(view.dtype)});
    for (std::size_t d = 0; d < view.shape.size(); ++d) {
      (view.byte_strides[d] < 0 ? span.begin : span.end) +=
          view.byte_strides[d] * (view.shape[d] - 1);
    }
  }
  std::ranges::sort(reaches, {}, &Span::begin);
  for (const Span& span : reaches) {
    if (spans_.empty() || spans_.back().end <= span.begin) spans_.push_back(span);
    spans_.back().end = std::max(spans_.back().end, span.end);
  }
  for (Span& span : spans_) {
    span.allocation = emulator::allocate(*where, span.lead() + (span.end - span.begin));
  }
  stream_ = emulator::make_stream(*where);
  for (Shard& shard : shards) {
    auto* data = static_cast<std::uint8_t*>(std::exchange(shard.view.data, nullptr));
    if (volume(shard.view.shape) != 0) {
      const Span& span = *std::prev(std::ranges::upper_bound(spans_, data, {}, &Span::begin));
      shard.view.data =
          static_cast<std::uint8_t*>(span.allocation) + span.lead() + (data - span.begin);
    }
    shards_.push_back({std::move(shard), where, stream_});
  }
  target_ = open_device_arrays(shards_);
  push();
}

Placed::~Placed() {
  if (stream_ != nullptr) emulator::finish(stream_);
  for (const Span& span : spans_) emulator::release(span.allocation);
}

Target& Placed::push() {
  for (const Span& span : spans_) {
    emulator::enqueue(stream_, [span, cells = Buffer(span.begin, span.end)] {
      std::ranges::copy(cells, emulator::bytes_at(span.allocation) + span.lead());
    });
  }
  return *target_;
}

void Placed::pull() {
  if (stream_ != nullptr) emulator::finish(stream_);
  for (const Span& span : spans_) {
    std::copy_n(emulator::bytes_at(span.allocation) + span.lead(), span.end - span.begin,
                span.begin);
  }
}

}  // namespace sparsesync::test
