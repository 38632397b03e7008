#pragma once

#include <memory>

#include "delta/update_builder.h"
#include "subscribe/state.h"

namespace sparsesync {

// Looks up a worker's weights for a version, where they may differ from it as a model does that was
// loaded from that version's checkpoint. It comes after refresh_for().
std::shared_ptr<const LiveWeights> open_worker(SubscriberState& state,
                                               const std::shared_ptr<const Schema>& schema,
                                               std::uint64_t version, LiveOptions options,
                                               GroupCall& call);

// Throws MismatchError if the worker holds a tensor in fewer bits than its new values need.
void require_room_for_results(const UpdateBuilder& builder, CallContext& context);

// Whether the weights were found to hold values that a patch cannot record.
[[nodiscard]] bool holds_inexact_cells(const LiveWeights& live);

}  // namespace sparsesync
