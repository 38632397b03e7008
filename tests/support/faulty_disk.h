#pragma once

#include <filesystem>
#include <functional>
#include <list>
#include <optional>
#include <set>
#include <string>

#include "support/model.h"

namespace sparsesync::test {

// While it lives, it stands between the library and the file system: the linker routes the system
// calls through it. It is for one thread.
class FaultyDisk {
 public:
  FaultyDisk();
  ~FaultyDisk();
  FaultyDisk(const FaultyDisk&) = delete;
  FaultyDisk& operator=(const FaultyDisk&) = delete;

  // Returns the errno with which a call fails, or zero.
  std::function<int(std::string_view call)> refuse;
  // As NFS does, until the file's folder is listed.
  bool remembers_missing_files = false;

  // From this write, flush, rename or removal on, nothing reaches the disk. That one may in part.
  void die_at(int change) { changes_left_ = change; }
  [[nodiscard]] bool is_dead() const { return changes_left_ && *changes_left_ < 0; }
  // Loses a random part of what was not flushed.
  void lose_power(Random& random);

 private:
  friend struct Calls;

  struct Unflushed {
    std::uint64_t inode = 0;  // Of the file or folder whose flush makes it last.
    std::function<void()> revert;
  };

  std::optional<int> changes_left_;
  std::list<Unflushed> writes_;
  std::list<Unflushed> entries_;
  std::set<std::filesystem::path> missing_;
};

}  // namespace sparsesync::test
