#pragma once

#include <string>

#include "base/file.h"
#include "format/records.h"

// What lies beside a checkpoint's weights and belongs to the model: its config and tokenizer.
namespace sparsesync {

std::vector<std::string> list_side_files(const fs::path& folder);
SideFiles read_side_files(const fs::path& folder);

}  // namespace sparsesync
