#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/chain.h"
#include "stream/router.h"

// Chooses the cheapest way to a version, tensor by tensor. It does no I/O of its own.
namespace sparsesync {

// What replaying a delta costs, in bytes of download. Even an empty one takes requests and time.
std::uint64_t replay_cost(std::uint64_t delta_bytes, const Schema& schema);

struct PlannedVersion {
  const TensorDigests* digests = nullptr;    // Null if they are unknown.
  std::optional<std::uint64_t> delta_bytes;  // Absent if no usable delta leads to the version.
  std::uint64_t lookup_bytes = 0;            // Paid however few tensors are wanted.
};

// A version that a replay may well start from.
struct LikelyStart {
  std::uint64_t version = 0;
  std::uint64_t anchor_bytes = 0;  // About what it takes to get there first.
};

// What can be known of the ways to the target without a look at each version.
struct Shortcuts {
  Router router;
  std::vector<LikelyStart> starts;
};

// The facts that a plan rests on. Each is asked for only when it can change the plan.
class History {
 public:
  virtual ~History() = default;

  virtual PlannedVersion at(std::uint64_t version) = 0;
  // The digests that the live weights have if they hold the version. Null if that cannot be told.
  virtual const TensorDigests* live_digests_at(std::uint64_t /*version*/,
                                               const PlannedVersion& info) {
    return info.digests;
  }
  // Whether what leads to the version can be decoded against just the live weights.
  virtual bool suits_live(std::uint64_t /*version*/) { return true; }
  virtual std::optional<std::uint64_t> anchor_bytes(std::uint64_t version) = 0;
  [[nodiscard]] virtual bool has_base() const { return true; }
  // The base's digests of these tensors, in the order of the schema. Empty without a base.
  virtual TensorDigests base_digests(const std::vector<std::size_t>& tensors) = 0;

  // Absent if there are no spans, or none can help.
  virtual std::optional<Shortcuts> shortcuts() { return std::nullopt; }
  // Those edges of the path that cannot be used.
  virtual Path find_lost(const Path& path) { return path; }
  // Tells that this version and those just before it will be asked about.
  virtual void expect_walk_from(std::uint64_t /*version*/) {}
};

struct Plan {
  std::uint64_t first_version = 0;
  Path path;  // From there to the target. It is what is replayed.
  std::optional<std::uint64_t> anchor;
  std::vector<Start> starts;
  std::vector<std::size_t> unreachable;
  bool live_is_first_version = false;
};

// `live` is null if no tensor may start from the live weights.
Plan make_plan(const Schema& schema, std::uint64_t target, const std::vector<std::size_t>& tensors,
               const TensorDigests* live, History& history);

}  // namespace sparsesync
