#include "relay/object_source.h"

#include "base/fail.h"
#include "base/hash.h"

namespace sparsesync {

HeldObject::HeldObject(File file) : file_(std::make_shared<const File>(std::move(file))) {
  const File::Stamp stamp = file_->stamp();
  size_ = static_cast<std::uint64_t>(stamp.bytes);
  tag_ = fmt::format("{:x}-{:x}-{:x}", stamp.inode, stamp.bytes, stamp.written_ns);
}

HeldObject::HeldObject(Buffer bytes)
    : memory_(to_shared(std::move(bytes))),
      size_(memory_.bytes.size()),
      tag_(to_hex(hash64(memory_.bytes))) {}

Buffer HeldObject::read(std::uint64_t offset, std::uint64_t length) const {
  if (file_) return file_->read(offset, length);
  const Bytes part = memory_.bytes.subspan(offset, length);
  return {part.begin(), part.end()};
}

WorkerState state_at(const ManifestPtr& head) {
  return head ? WorkerState{.version = head->version, .digest = head->digest} : WorkerState();
}

Metric version_metric(std::uint64_t version) {
  return {"sparsesync_version", "The newest version that is served.", version};
}

}  // namespace sparsesync
