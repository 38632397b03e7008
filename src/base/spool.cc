#include "base/spool.h"

#include <algorithm>

#include "base/bounds.h"
#include "base/folder.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kMemoryBytes = 48 * limits::kMiB;
// Pieces share a mapping, because a process may hold only some 65,000 of them.
constexpr std::uint64_t kSegmentBytes = 256 * limits::kMiB;

}  // namespace

SharedBytes Spool::keep(Buffer bytes) {
  if (memory_bytes_ + bytes.capacity() <= kMemoryBytes) {
    memory_bytes_ += bytes.capacity();
    return to_shared(std::move(bytes));
  }
  if (!segment_ || segment_used_ + bytes.size() > mapping_.bytes.size()) {
    if (folder_) make_folders(*folder_);
    File segment = File::temporary(folder_);
    mapping_ = segment.map(std::max<std::uint64_t>(kSegmentBytes, bytes.size()));
    segment_ = std::move(segment);
    segment_used_ = 0;
  }
  segment_->write_at(segment_used_, bytes);
  const Bytes kept = mapping_.bytes.subspan(segment_used_, bytes.size());
  segment_used_ += bytes.size();
  return {kept, mapping_.owner};
}

SharedBytes Spool::keep(const File& file) {
  const std::uint64_t bytes = file.size();
  if (memory_bytes_ + bytes <= kMemoryBytes) return keep(file.read(0, bytes));
  if (folder_) make_folders(*folder_);
  const File copy = File::temporary(folder_);
  copy.copy_from(file);
  return copy.map(copy.size());
}

}  // namespace sparsesync
