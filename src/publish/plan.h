#pragma once

#include <optional>
#include <string>

#include "format/records.h"

namespace sparsesync {

// What is known of a version when its turn comes to be committed.
struct PublishFacts {
  VersionKind kind = VersionKind::kDelta;  // That was asked for.
  std::optional<std::string> tip;          // The digest of the stream's newest version, if any.
  std::optional<std::string> delta_from;   // That which its delta leads from, if it has one.
  std::optional<std::string> weights;      // That of its weights, if they are at hand.
};

enum class PublishPlan : std::uint8_t {
  kDelta,      // Upload the delta that was encoded.
  kUnchanged,  // Upload an empty delta, since the weights are the tip.
  kRebase,     // Rebuild the tip from the stream and encode against it, or failing that an anchor.
  kAnchor,     // Upload all the weights.
  kBase,       // Upload nothing but digests, since every worker has the weights.
  kAbandon,    // There is only a delta, and it leads from a version that failed.
};

// Decides what a publish sends. It does no I/O.
PublishPlan plan_publish(const PublishFacts& facts);

}  // namespace sparsesync
