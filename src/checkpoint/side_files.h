#pragma once

#include <map>
#include <string>

#include "base/file.h"

// What lies beside a checkpoint's weights and belongs to the model: its config and tokenizer.
namespace sparsesync {

using SideFiles = std::map<std::string, Buffer>;

// A list of kinds, so that neither optimizer state nor a stray secret travels with the weights.
[[nodiscard]] bool is_side_file_name(std::string_view name);
std::vector<std::string> list_side_files(const fs::path& folder);
SideFiles read_side_files(const fs::path& folder);

}  // namespace sparsesync
