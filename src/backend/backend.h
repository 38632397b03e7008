#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "backend/chain.h"
#include "backend/change_log.h"
#include "backend/patch.h"
#include "backend/residence.h"
#include "tensor/chunks.h"

// The seam between what is to be done with some parts of the weights, and who computes it. A result
// has an item for each part. Callbacks run on the calling thread, unless they say otherwise.
namespace sparsesync {

// Receives a copy of the weights.
class Sink {
 public:
  virtual ~Sink() = default;
  // Returns the block's slot. It may be asked about a tensor again. `device` holds the block, and
  // is null for the host.
  virtual std::size_t admit(const TensorSpec& tensor, const Box& block, cuda::Device* device) = 0;
  // Several threads may write disjoint boxes at once.
  virtual void overwrite(std::size_t slot, const Box& box, Bytes cells) = 0;
  // The copy, with a shard for each slot, if a device may write it in place.
  [[nodiscard]] virtual const Source* slots() const { return nullptr; }
};

// Reads each part's shard in the schema's dtype.
struct ReadJob {
  const Source& source;
  const Schema& schema;
  std::string_view doing = "reading the weights";
  Sink* sink = nullptr;  // Gets all but the replicas. A part's partner is its slot.
  bool wants_sums = true;
};

// Old weights that move on to the new ones as those are encoded.
class Baseline {
 public:
  virtual ~Baseline() = default;
  virtual void advance(const BlockPatch& patch) = 0;  // Any thread may call.
  virtual void advance(Patch patch) = 0;
};

// A replica is only summed.
struct EncodeJob {
  const Source& weights;
  const Schema& schema;
  const Layout* old = nullptr;  // Null for an anchor.
  Baseline* baseline = nullptr;
  Profile profile = Profile::kSmallest;
  const std::vector<bool>& is_twin;  // For each tensor: another tensor's chunks serve it.
  const std::vector<bool>& is_lost;  // For each tensor, or empty: it has no old values.
  // Gets the chunks that have changes, in order.
  std::function<void(const Part&, std::uint64_t tile, Bytes payload, std::uint64_t changed)> add;

  [[nodiscard]] bool is_relative(const Part& part) const {
    return old != nullptr && !part.is_replica && (is_lost.empty() || !is_lost[part.tensor]);
  }
  [[nodiscard]] bool is_coded(const Part& part) const {
    return !part.is_replica && !is_twin[part.tensor];
  }
};

struct EncodedPart {
  Sum old_sum;
  Sum new_sum;
  std::uint64_t changed = 0;
};

// What a chunk of the live weights lacks of a chain's result.
struct TilePatch {
  Sum live_sum;
  Sum new_sum;
  bool decodes = true;
  std::vector<BlockPatch> patches;  // For each shard that differs from the result.
};

// For a replay that overlaps the arrival of its payloads.
struct ReplayHooks {
  BeforeWave before_wave;     // It may add to the chain's payloads.
  double changed_share = 0;   // In the last delta, for as long as its payloads cannot tell.
  bool base_is_near = false;  // The live weights are likely to differ little from the chain's base.
  // A tile's result, if the host has worked it out already. Any thread calls it.
  std::function<std::optional<TilePatch>(const Chain&, const Chunk&)> recall;
};

// Compares the live weights with a chain's result. Each difference goes to `keep`, or else is
// written to `target` at once.
struct ReplayJob {
  const Chain& chain;
  const Layout& live;
  std::string_view doing;
  const ReplayHooks& hooks;
  std::function<void(std::size_t tensor, ChunkPatch)> keep;
  Target* target = nullptr;
};

struct ReplayedPart {
  Sum live_sum;
  Sum new_sum;
  bool is_sound = true;  // Its payloads decoded, and a write found no foreign cell.
};

// Notes in the log how each part's shard of `after` differs from its partner in `before`.
struct NoteJob {
  const Source& before;
  const Source& after;
  ChangeLog& log;
};

// Casts each part's partner in `master` into its shard of `working`, and notes the changes.
struct CastJob {
  const Source& master;
  Target& working;
  const Schema& schema;  // Of `working`.
  ChangeLog& log;
  std::multimap<std::size_t, std::size_t> noted_as;  // From a shard's memory to the log's tensors.

  [[nodiscard]] std::size_t memory_of(std::size_t shard) const {
    return working.shards()[shard].tied_to.value_or(shard);
  }
};

class Backend {
 public:
  using Parts = std::span<const Part>;

  virtual ~Backend() = default;

  virtual std::vector<Sum> read(const ReadJob& job, Parts parts, Work& work) = 0;
  virtual std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts, Work& work) = 0;
  virtual std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts, Work& work) = 0;
  virtual void note(const NoteJob& job, Parts parts, Work& work) = 0;
  virtual void cast(const CastJob& job, Parts parts, Work& work) = 0;
};

// Gives each part to the back end that computes where the part lies.
Backend& backend();

// The device that would replay a tensor, or null for the host.
cuda::Device* replaying_device(const Layout& live, std::size_t tensor);

}  // namespace sparsesync
