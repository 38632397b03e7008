#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "checkpoint/mirror.h"
#include "stream/lookahead.h"
#include "sync/stage.h"

namespace sparsesync {

struct PullerOptions {
  std::optional<fs::path> base;
  std::optional<std::uint64_t> patch_bytes;
  int threads = 1;
};

struct Pulled {
  ManifestPtr manifest;
  bool has_written = false;  // False if the mirror was right already.
  bool has_changed_stream = false;
  std::uint64_t bytes = 0;  // Downloaded.
};

// Keeps a mirror at a version of a stream. Any number of processes may share the mirror.
class Puller {
 public:
  using Visit = std::function<void(const Pulled&)>;
  // A caller that checks what it reads may take the mirror's word for what it holds.
  enum class Trust : std::uint8_t { kNone, kClaim };

  Puller(std::shared_ptr<Store> store, fs::path folder, PullerOptions options);

  // Brings the mirror to the version, or to the newest, and verifies it. No process changes the
  // folder until `while_held` returns. A version that is still to come is waited for.
  Pulled pull(std::optional<std::uint64_t> version, const Deadline& deadline,
              const Visit& while_held = nullptr, Trust trust = Trust::kNone);
  // Comes after pull(). Takes the shared lock, or throws ConflictError if the mirror has moved on.
  Mirror& lock_at(const Manifest& manifest);

  // Whether the stream has moved on from `handled`, which may be null. It waits for up to a second,
  // and throws NotFoundError while there is no stream.
  bool await_newer(const ManifestPtr& handled, const Deadline& deadline);

 private:
  void settle(Pulled& pulled, bool takes_newer, bool is_retry, Trust trust, Work& work);
  bool verify(const Manifest& manifest, Work& work);
  void update(const ManifestPtr& target, bool is_retry, Work& work);
  bool patch(const ManifestPtr& target, bool is_retry, Work& work);
  void adopt(Work& work);
  std::optional<Holding> claimed(const Manifest& target, const Deadline& deadline);
  SideFiles side_files(const Manifest& manifest, const Deadline& deadline);

  fs::path folder_;
  PullerOptions options_;
  Courier courier_;
  std::unique_ptr<Mirror> mirror_;  // Made once there is a stream, so a typo leaves no folder.
  std::optional<Lookahead> lookahead_;
};

}  // namespace sparsesync
