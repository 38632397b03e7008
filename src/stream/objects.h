#pragma once

#include <string>
#include <vector>

#include "format/keys.h"
#include "sparsesync/store.h"

namespace sparsesync {

// Of the manifests, anchor records or epochs. Ascending. Other objects in the folder are ignored.
std::vector<std::uint64_t> list_numbers(Store& store, const char* folder, const Deadline& deadline);

// How an object is called in errors.
std::string describe_object(const Store& store, const std::string& key);

// Throws std::invalid_argument unless it is a number of versions to retain.
void require_valid_keep(std::uint64_t keep);

}  // namespace sparsesync
