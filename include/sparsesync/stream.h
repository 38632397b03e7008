#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sparsesync/runtime.h"
#include "sparsesync/store.h"
#include "sparsesync/weights.h"

namespace sparsesync {

struct StreamOptions {
  // The checkpoint of version 0, for a stream that has neither it nor an anchor.
  std::optional<std::filesystem::path> base;
  // For temporary files of the model's size. The default is TMPDIR.
  std::optional<std::filesystem::path> cache_dir;
  int threads = default_threads();
  std::shared_ptr<Runtime> runtime = system_runtime();
};

struct VersionInfo {
  std::uint64_t version = 0;
  // Of its commit, in seconds since 1970 by the publisher's clock. Release 0.1.0 wrote none.
  std::optional<double> time;
  std::string metadata;  // A JSON object.
  std::string digest;
  std::uint64_t bytes = 0;  // Of its own delta or anchor.
};

struct Audit {
  std::uint64_t oldest = 0;  // That is retained.
  std::uint64_t newest = 0;
  std::uint64_t rebuilt = 0;      // Versions that were decoded, and had the right digests.
  std::uint64_t checksummed = 0;  // Versions with nothing to start from, whose objects are sound.
  std::uint64_t anchors = 0;
  std::uint64_t spans = 0;
};

struct CompareOptions {
  std::optional<std::uint64_t> version;  // The default is the newest.
  std::optional<DType> dtype;            // Cast the weights first, as a Publisher would.
  CallOptions call;
};

// Reads and maintains a stream, safely beside its publisher and its workers. Any thread may call.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Store> store, StreamOptions options = {});

  // These three find nothing while there is no stream, where the others throw NotFoundError.
  std::optional<VersionInfo> newest(const CallOptions& call = {});
  // All of them, or the `last` ones, oldest first. It includes those that retention has removed.
  std::vector<VersionInfo> versions(std::optional<std::uint64_t> last = {},
                                    const CallOptions& call = {});
  // The newest version whose metadata has every member of this JSON object.
  std::optional<VersionInfo> find(const std::string& metadata, const CallOptions& call = {});

  // The sorted names of the tensors that differ from the version's, or that only one side has.
  std::vector<std::string> compare(Source& weights, const CompareOptions& options = {});
  // Rebuilds every retained version. Throws CorruptError if anything is damaged.
  Audit verify(const CallOptions& call = {});

  // These two return the bytes that they have added.
  std::uint64_t anchor(std::optional<std::uint64_t> version = {}, const CallOptions& call = {});
  std::uint64_t compact(const CallOptions& call = {});
  // Leaves exactly the newest `keep` versions, and returns the bytes that it has removed.
  std::uint64_t gc(std::uint64_t keep, const CallOptions& call = {});

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace sparsesync
