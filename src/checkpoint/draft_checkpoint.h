#pragma once

#include <deque>
#include <string>
#include <vector>

#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/file_style.h"
#include "delta/chain_source.h"
#include "delta/digests.h"

namespace sparsesync {

// The files of a checkpoint that is still to be written.
struct FileSplit {
  std::vector<std::pair<std::string, FileLayout>> files;
  std::optional<std::pair<std::string, Buffer>> index;

  [[nodiscard]] std::vector<std::string> names() const;
};

// The same names and headers as an existing checkpoint.
FileSplit split_like(const Checkpoint& checkpoint);
// Hugging Face's names, with files of at most `file_bytes` unless one tensor is larger.
FileSplit split_by_size(const Schema& schema, std::uint64_t file_bytes, const FileStyle& style);

// A chain's result, written and verified under temporary names.
class DraftCheckpoint final : private Sink {
 public:
  // `drafts` is a folder on the file system where the checkpoint is to go.
  DraftCheckpoint(FileSplit split, ChainSource& source, const Schema& schema,
                  const fs::path& drafts, CallContext& context);

  [[nodiscard]] const FileSplit& split() const { return split_; }
  // Replaces names, never contents, so a file that another name links to does not change.
  void install(const fs::path& folder);

 private:
  struct Slot {
    const File* file;
    const StoredTensor* tensor;
  };

  std::size_t admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) override;
  void overwrite(std::size_t slot, const Box& box, Bytes cells) override;

  FileSplit split_;
  const Schema& schema_;
  std::deque<DraftFile> drafts_;  // In the order of the split's names.
  std::vector<Slot> slots_;
};

}  // namespace sparsesync
