#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "sparsesync/subscriber.h"

namespace sparsesync {

struct MirrorOptions {
  // A checkpoint of version 0, to read instead of downloading it.
  std::optional<std::filesystem::path> base;
  int threads = default_threads();
};

// Keeps a checkpoint folder at a version of a stream, as `sparsesync pull` does, and may share the
// folder with such processes. Any thread may call.
class Mirror {
 public:
  Mirror(std::shared_ptr<Store> store, const std::filesystem::path& folder,
         const MirrorOptions& options = {});

  // Verifies the folder, and patches or repairs it. Returns nothing if it is still the version that
  // the last call returned. Without a `wait`, it throws NotFoundError while there is no stream.
  std::optional<UpdateInfo> sync(const SyncOptions& options = {});
  // What the folder records. Absent before the first sync, and while any process writes to it.
  [[nodiscard]] std::optional<std::uint64_t> version() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace sparsesync
