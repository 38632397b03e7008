#pragma once

#include <optional>
#include <set>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/file_style.h"
#include "checkpoint/side_files.h"
#include "delta/chain_source.h"
#include "delta/pending_write.h"

namespace sparsesync {

// The version that a mirror holds.
struct Claim {
  std::uint64_t stream = 0;
  std::uint64_t version = 0;
  std::string digest;

  friend bool operator==(const Claim&, const Claim&) = default;
};

struct MirrorState {
  std::optional<Claim> claim;   // Absent from before the first write until after the last.
  std::set<std::string> owned;  // The only files that may be replaced or removed.
};

// What a mirror is to have beside its tensors.
struct MirrorFiles {
  SideFiles side_files;
  FileStyle style;
};

// The weights of a mirror, which are in all of its files even if a loader would read only one.
std::unique_ptr<Checkpoint> open_folder(const fs::path& folder,
                                        File::Mode mode = File::Mode::kRead);

MirrorState parse_mirror_state(Bytes text, std::string_view what);

// A checkpoint folder that is kept at a version, and survives a crash at any write. Reading needs
// one of the locks, and writing the exclusive one.
class MirrorFolder {
 public:
  explicit MirrorFolder(fs::path folder);

  // Where its state, lock, journal and drafts lie.
  static fs::path private_folder(const fs::path& folder) { return folder / ".sparsesync"; }
  // What it claims now. That takes no lock, and creates nothing.
  static std::optional<Claim> recorded_claim(const fs::path& folder);
  // The file that the locks are on.
  static File open_lock(const fs::path& folder);

  // Does not wait. After a failure no lock is held.
  [[nodiscard]] bool try_lock(File::Lock lock);
  void unlock() { lock_.unlock(); }

  // As of the last lock.
  [[nodiscard]] const MirrorState& state() const { return state_; }
  // Files that look like weights, and are not ours.
  [[nodiscard]] std::vector<std::string> foreign_weights() const;
  [[nodiscard]] std::optional<Buffer> read_side_file(const std::string& name) const;
  // What a stream's side files come to in this folder.
  [[nodiscard]] MirrorFiles unpack(SideFiles stored) const;
  [[nodiscard]] bool holds(const std::string& name, const Buffer& content) const {
    return read_side_file(name) == content;
  }
  [[nodiscard]] bool holds(const SideFiles& files) const;
  // Of those that it owns, as they are now.
  [[nodiscard]] std::uint64_t hash_side_files() const;
  // Throws ConflictError if writing these would replace another's file.
  void require_room_for(const SideFiles& files) const;

  void drop_claim();
  // Finishes what a killed process began.
  void recover();
  // Takes over the weights in the folder, and those of `files` that it holds.
  void adopt(const SideFiles& files);
  // The weights, ready to patch: any file with another link is first given its own copy. Null if
  // they are absent or damaged.
  [[nodiscard]] std::unique_ptr<Checkpoint> open_for_patching() const;

  // Both leave the mirror without a claim.
  void patch(PendingWrite& write, int threads);
  void rebuild(ChainSource& source, const Schema& schema, const MirrorFiles& files,
               CallContext& context);
  // Writes the side files, and then the claim.
  void finish(const SideFiles& files, const Claim& claim);

 private:
  void save(MirrorState state);
  void remove_owned(const std::function<bool(const std::string&)>& is_unwanted);

  fs::path folder_;
  fs::path private_folder_;
  File lock_;
  MirrorState state_;
};

// Gives up a mirror's lock when it ends.
struct MirrorUnlocker {
  void operator()(MirrorFolder* mirror) const { mirror->unlock(); }
};
using MirrorLock = std::unique_ptr<MirrorFolder, MirrorUnlocker>;

}  // namespace sparsesync
