#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/group.h"
#include "sparsesync/runtime.h"
#include "sparsesync/store.h"
#include "sparsesync/weights.h"

namespace sparsesync {

struct SubscriberOptions {
  // A checkpoint of version 0, to read instead of downloading it.
  std::optional<std::filesystem::path> base;
  // Follow just these tensors. Otherwise the names must match exactly.
  std::optional<std::vector<std::string>> only;
  // Where large downloads and patches are spooled, by default in TMPDIR. Ranks whose blocks do not
  // fit the stream's cuts need it, and those of one host then share a mirror in it.
  std::optional<std::filesystem::path> cache_dir;
  // An update whose patch is larger waits in a file, and has no undo. The default is 256 MiB, or a
  // tenth of the weights if that is more.
  std::optional<std::uint64_t> patch_bytes;
  int threads = default_threads();
  std::shared_ptr<Runtime> runtime = system_runtime();
  // The ranks that hold the weights between them. Every rank then prepares, commits and undoes.
  std::shared_ptr<Group> group;
};

struct SyncOptions {
  // Wait for this version, or go back to it. The default is the newest.
  std::optional<std::uint64_t> version;
  // How long to wait for something newer before returning null.
  Seconds wait{0};
  CallOptions call;
};

enum class UpdateKind : std::uint8_t {
  kDelta,    // From the version before.
  kCatchUp,  // From any other version.
  kFull,     // Most of the weights are loaded whole.
  kRepair,   // The weights had lost their version.
};

struct UpdateInfo {
  std::uint64_t version = 0;
  std::string digest;
  std::string metadata;                      // A JSON object.
  std::vector<std::string> changed_tensors;  // Sorted. Those that change on this rank.
  std::uint64_t bytes = 0;                   // Downloaded.
  bool undoable = true;
  std::string backend = "host";  // "cuda" if any weights were computed on a GPU.
  // What this rank copied between host and devices, either way. The commit adds its own.
  std::uint64_t bus_bytes = 0;
  // Said once: that this rank needs a mirror or a private copy, and which split would spare it, or
  // which tensors a model passes over.
  std::string warning;
  UpdateKind kind = UpdateKind::kDelta;
  std::vector<std::string> repaired_tensors;  // Sorted. Those that were found overwritten.
  // The phases, which begin once the version exists. Fetching counts only where it held up the
  // rest.
  double fetch_seconds = 0;
  double verify_seconds = 0;  // Decoding too.
  double commit_seconds = 0;  // Zero until the commit.
};

// A version that has been fetched, decoded and verified against the live weights.
class Update {
 public:
  virtual ~Update() = default;
  [[nodiscard]] virtual const UpdateInfo& info() const = 0;

  // Writes the changed elements: nothing may read the weights meanwhile. Throws ConflictError if
  // another update was committed since this one was prepared, and MismatchError if an element no
  // longer holds its old bits. A failed write is undone, or leaves the subscriber with no version.
  // The timeout covers only the waits for another thread's call, and for other ranks.
  virtual void commit(const CallOptions& call = {}) = 0;
  // Takes back the newest commit.
  virtual void undo(const CallOptions& call = {}) = 0;
};

// Keeps weights at a version of a stream. It never writes to the store. Any thread may call.
class Subscriber {
 public:
  Subscriber(std::shared_ptr<Store> store, std::shared_ptr<Target> weights,
             SubscriberOptions options = {});

  // Reads the weights but does not write them. Returns null if they are verified to be the wanted
  // version already, or if there is no stream yet. Weights that something else overwrote get an
  // update that repairs them.
  std::shared_ptr<Update> prepare(const SyncOptions& options = {});
  // Prepares and commits.
  std::shared_ptr<Update> sync(const SyncOptions& options = {});
  // Returns at once, and ends the calls that are under way, though never in a write. One that has a
  // `wait` returns null, and any other throws TimeoutError. Later calls are refused.
  void close();

  // Absent until the weights are proven to be a version, and while a commit writes.
  [[nodiscard]] std::optional<std::uint64_t> version() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace sparsesync
