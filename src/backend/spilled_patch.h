#pragma once

#include <vector>

#include "base/spool.h"
#include "base/thread_pool.h"
#include "sparsesync/weights.h"

namespace sparsesync {

// Decoded changes that are too many for memory, in nameless files. They can be written only
// forward.
class SpilledPatch {
 public:
  // `live` is what the changes are for, and must outlive the calls to add().
  SpilledPatch(const Target& live, fs::path folder) : live_(&live), spool_(std::move(folder)) {}

  // Throws StoreError if the folder has no room.
  void add(const BlockPatch& patch);
  // Forgets the changes of the marked shards.
  void drop(const std::vector<bool>& is_dropped);
  // Maps every page now, so that the write does not wait for that.
  void load_pages() const;
  // As Target::write.
  std::uint64_t write(Target& target, ThreadPool& pool) const;

 private:
  struct Record {
    std::size_t shard = 0;
    Box box;
    std::size_t positions = 0;
    bool has_old_bits = true;
    SharedBytes bytes;  // The positions, the old bits and the new bits.
  };

  static BlockPatch patch_of(const Record& record, const Target& target, BlockPatch reused);

  const Target* live_;
  Spool spool_;
  std::vector<Record> records_;
};

}  // namespace sparsesync
