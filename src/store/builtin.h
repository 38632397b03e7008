#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "sparsesync/store.h"

namespace sparsesync {

std::shared_ptr<Store> open_directory_store(const std::filesystem::path& folder);
std::shared_ptr<Store> make_memory_store(std::string name);

// Throws std::invalid_argument unless the key is one or two plain, visible names.
void require_valid_key(const std::string& key);
// The part of `range` that lies within an object.
ByteRange clip(ByteRange range, std::uint64_t object_bytes);

}  // namespace sparsesync
