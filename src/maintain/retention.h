#pragma once

#include "ranks/collective.h"
#include "stream/client.h"

namespace sparsesync {

struct Collected {
  std::uint64_t oldest = 0;  // The payloads of the versions before this one were removed.
  std::uint64_t objects = 0;
  std::uint64_t bytes = 0;
  std::uint64_t anchor_bytes = 0;  // Added.
};

// By version, whether its anchor was found sound. One that the caller has just written is.
using KnownAnchors = std::map<std::uint64_t, bool>;

// Removes what the newest `keep` versions do not need, given the anchors that there are, and what
// failed uploads left. It is safe beside publishers, readers and other collectors. Before it relies
// on an anchor that is not known, it reads it.
Collected collect(StreamClient& client, const Manifest& head, std::uint64_t keep,
                  KnownAnchors& known, const Deadline& deadline);

// What collect() would give as the oldest version, if every anchor is sound. It lists nothing.
std::uint64_t newest_start_to_keep(StreamReader& reader, const Manifest& head, const Index& index,
                                   std::uint64_t keep, const Deadline& deadline);

// The versions before it have lost their data. It lists nothing.
std::uint64_t oldest_retained(StreamReader& reader, const Manifest& head, const Deadline& deadline);

// Also makes sure of a sound anchor at the oldest version to keep, so that exactly `keep` remain.
Collected collect_exactly(StreamClient& client, std::uint64_t keep, GroupCall& call);

}  // namespace sparsesync
