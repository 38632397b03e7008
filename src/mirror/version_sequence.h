#pragma once

#include "base/file.h"
#include "stream/reader.h"

namespace sparsesync {

// Every version that is a multiple of `stride`, in order. Its place is kept in the mirror, so a
// restart repeats at most the version that was under way, and skips none.
class VersionSequence {
 public:
  // Without a place or a `first`, it begins at the oldest version that is retained.
  VersionSequence(std::shared_ptr<Store> store, const fs::path& mirror, std::uint64_t stride,
                  std::optional<std::uint64_t> first);

  // Null unless it exists yet. Throws UnsupportedError if retention has removed it.
  ManifestPtr next(const Deadline& deadline);
  void note_handled(const Manifest& version);
  // Returns once the stream may have moved on.
  void await_change(const Deadline& deadline);

 private:
  std::optional<std::uint64_t> last_handled(const Manifest& head, const Deadline& deadline);

  StreamReader reader_;
  fs::path place_;
  std::uint64_t stride_;
  std::optional<std::uint64_t> first_;
  std::uint64_t newest_ = 0;
};

}  // namespace sparsesync
