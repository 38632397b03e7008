#pragma once

#include <map>
#include <span>
#include <vector>

#include "backend/change_log.h"
#include "backend/host/decoded_tiles.h"
#include "backend/patch.h"
#include "backend/residence.h"
#include "backend/undo_log.h"
#include "format/bucket.h"
#include "tensor/chunks.h"

// The seam between what is to be done with some parts of the weights, and who computes it. A result
// has an item for each part.
namespace sparsesync {

// Reads each part's shard in the schema's dtype.
struct ReadJob {
  const Source& source;
  const Schema& schema;
  std::string_view doing = "reading the weights";
  Sink* sink = nullptr;  // Gets all but the replicas. A part's partner is its slot.
  bool wants_sums = true;
};

// A replica is only summed.
struct EncodeJob {
  const Source& weights;
  const Schema& schema;
  const TensorMap* old = nullptr;  // Null for an anchor.
  UndoLog* undo_log = nullptr;     // If `old` is a snapshot that is to move on to the weights.
  Profile profile = Profile::kSmallest;
  const std::vector<bool>& is_twin;  // For each tensor: another tensor's chunks serve it.
  const std::vector<bool>& is_lost;  // For each tensor, or empty: it has no old values.
  BucketBuilder& buckets;            // Gets the chunks that have changes, in order.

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

// Compares the live weights with a chain's result. Each difference goes to `patch`, or else is
// written to `target` at once.
struct ReplayJob {
  const Chain& chain;
  const TensorMap& live;
  std::string_view doing;
  DecodedTiles* decoded = nullptr;  // Results that the host has worked out already.
  Patch* patch = nullptr;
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

// Finds the peaks of each part's shard, in BF16. They go to its partner in `peaks`, which has the
// blocks that the shard touches, lies where the shard does, and holds zeros if that is the host.
struct PeakJob {
  const Source& source;
  const Schema& schema;
  std::span<const Quantizing> how;  // For each partner.
  DeviceArrays& peaks;
};

class Backend {
 public:
  using Parts = std::span<const Part>;

  virtual ~Backend() = default;

  virtual std::vector<Sum> read(const ReadJob& job, Parts parts, CallContext& context) = 0;
  virtual std::vector<EncodedPart> encode(const EncodeJob& job, Parts parts,
                                          CallContext& context) = 0;
  virtual std::vector<ReplayedPart> replay(const ReplayJob& job, Parts parts,
                                           CallContext& context) = 0;
  virtual void note(const NoteJob& job, Parts parts, CallContext& context) = 0;
  virtual void cast(const CastJob& job, Parts parts, CallContext& context) = 0;
  virtual void find_peaks(const PeakJob& job, Parts parts, CallContext& context) = 0;
};

// These give each part to the back end that computes where the part lies.
std::vector<Sum> read_parts(const ReadJob& job, Backend::Parts parts, CallContext& context);
std::vector<EncodedPart> encode_parts(const EncodeJob& job, Backend::Parts parts,
                                      CallContext& context);
std::vector<ReplayedPart> replay_parts(const ReplayJob& job, Backend::Parts parts,
                                       CallContext& context);
void note_parts(const NoteJob& job, Backend::Parts parts, CallContext& context);
void cast_parts(const CastJob& job, Backend::Parts parts, CallContext& context);
void find_peaks_of_parts(const PeakJob& job, Backend::Parts parts, CallContext& context);

// The device that would replay a tensor, or null for the host.
cuda::Device* replaying_device(const TensorMap& live, std::size_t tensor);

}  // namespace sparsesync
