#pragma once

#include <algorithm>
#include <array>

#include "format/records.h"
#include "sparsesync/subscriber.h"

namespace sparsesync {

inline std::string_view name_of(UpdateKind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"delta", "catch-up", "full", "repair"};
  return kNames.at(static_cast<std::size_t>(kind));
}

// Of an update that is no repair. `from` is the version that the weights held, if they held one.
inline UpdateKind kind_of_update(std::optional<std::uint64_t> from, const Manifest& target,
                                 bool loads_most) {
  if (!from || loads_most) return UpdateKind::kFull;
  return *from + 1 == target.version ? UpdateKind::kDelta : UpdateKind::kCatchUp;
}

}  // namespace sparsesync
