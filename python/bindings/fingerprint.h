#pragma once

#include <optional>

#include "base/hash.h"
#include "bindings.h"

namespace sparsesync::python {

// A hash of where some arrays lie and how, which is many times quicker to get than their Blocks.
// `named` is what BlockProvider.arrays() gave. It is absent if there is a kind of array that it
// cannot tell about. `owners`, unless it is null, gets what keeps their memory alive.
std::optional<Hash128> fingerprint_of(nb::handle named, nb::list* owners);

}  // namespace sparsesync::python
