#pragma once

#include "delta/pending_write.h"
#include "stream/client.h"
#include "stream/early_decoder.h"
#include "subscribe/state.h"

// Chooses where a subscriber's tiles come from, and runs an UpdateBuilder on all its ranks.
namespace sparsesync {

// All that a commit needs.
struct Preparation {
  PendingWrite write;
  Position position;                         // After the write.
  std::vector<std::string> changed_tensors;  // Sorted.
  std::optional<Position> found;             // A version that the weights were found to hold now.
  std::optional<EngineLoad> load;
  // The copy that the commit reads, if it reads one. It must still be at the version then.
  bool reads_mirror = false;
  std::shared_ptr<const LocalCopy> private_copy;
  bool loses_old_cells = false;  // They were in a wider dtype than the patch has.
  bool loads_most = false;       // Of the cells, from an anchor or the base.
  Seconds verify_time{0};
};

struct PrepareRequest {
  ManifestPtr target;
  bool is_retry = false;
  EarlyDecoder* early = nullptr;  // Of these weights, with nothing committed since.
};

// Both invalidate the state's position as soon as the weights turn out not to hold it.
Preparation prepare_version(SubscriberState& state, const PrepareRequest& request, GroupCall& call);
// Only checks the position, which needs no store.
void check_position(SubscriberState& state, GroupCall& call);

}  // namespace sparsesync
