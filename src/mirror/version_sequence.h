#pragma once

#include "base/file.h"
#include "stream/reader.h"

namespace sparsesync {

// Every version that is a multiple of `stride`, in order. Its place is kept in the mirror, so a
// restart repeats at most the version that was under way, and skips none.
class VersionSequence {
 public:
  // It takes none before `first`. Without that or a place, it begins at the oldest retained one.
  // Each purpose and stride has a place of its own.
  VersionSequence(std::shared_ptr<Store> store, const fs::path& mirror, std::string_view purpose,
                  std::uint64_t stride, std::optional<std::uint64_t> first);

  // Null unless it exists yet. Throws UnsupportedError if retention has removed it.
  ManifestPtr next(const Deadline& deadline);
  void note_handled(const Manifest& version) { save(version.version + 1, version); }
  // Returns once the stream may have moved on.
  void await_change(const Deadline& deadline);

 private:
  struct Place {
    std::uint64_t least = 0;  // Those before it are done with.
    Manifest seen;            // Ties the place to a history. Only some fields are kept.
  };

  [[nodiscard]] std::optional<Place> load() const;
  void save(std::uint64_t least, const Manifest& seen);
  // Where to go on, which is earlier if the store has been restored and has gone on differently.
  std::uint64_t least_in_history(const Place& place, const Manifest& head,
                                 const Deadline& deadline);

  StreamReader reader_;
  fs::path file_;
  std::uint64_t stride_;
  std::optional<std::uint64_t> first_;
  std::optional<Place> place_ = load();
  std::uint64_t newest_ = 0;
};

}  // namespace sparsesync
