#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/file.h"
#include "tensor/schema.h"

// The header of one safetensors file.
namespace sparsesync {

struct StoredTensor {
  TensorSpec spec;
  std::uint64_t offset = 0;  // In the file.
};

using HeaderMetadata = std::map<std::string, std::string>;

struct FileLayout {
  Buffer header;                      // With its length field.
  std::vector<StoredTensor> tensors;  // In the order of their data.
  std::uint64_t file_bytes = 0;
  HeaderMetadata metadata;  // Of a file that was read. It leaves out the usual "format".
};

// Throws CorruptError unless the tensors fill the file exactly, and UnsupportedError for a file of
// another kind that it recognises.
FileLayout read_layout(const File& file);

// A layout in which every tensor is aligned.
FileLayout make_layout(std::vector<TensorSpec> tensors, const HeaderMetadata& metadata = {});

}  // namespace sparsesync
