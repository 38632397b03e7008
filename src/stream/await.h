#pragma once

#include "format/keys.h"
#include "sparsesync/error.h"
#include "sparsesync/store.h"
#include "stream/reader.h"
#include "stream/retry.h"

namespace sparsesync {

// From further away, a request is worth sending on a guess.
inline constexpr Seconds kNearRoundTrip{0.01};

// After so long, a waiting reader looks whether the location was reused. It hears of a new version
// later during that look, so the looks take only a small share of its time.
inline Seconds longest_await(Seconds round_trip) {
  return std::clamp(30 * round_trip, Seconds(1), Seconds(10));
}

// How much longer than it was asked to a call may wait for a store that says nothing.
inline constexpr Seconds kLongestSilence{20};

// StreamReader::head, for a caller that has said how long it wants to wait.
inline ManifestPtr look_for_head(StreamReader& reader, const Deadline& deadline) {
  const Deadline bounded = deadline.within(kLongestSilence);
  try {
    return reader.head(bounded);
  } catch (const TimeoutError&) {
    if (bounded.remaining() > Seconds(0) || deadline.remaining() <= Seconds(0)) throw;
    fail<SilentStore>("{} has not told its newest version within {:g} s. Is its server frozen?",
                      quote(reader.store().name()), kLongestSilence.count());
  }
}

// Returns once the version may exist, and within longest_await().
inline void await_version(Store& store, std::uint64_t version, Seconds longest,
                          const Deadline& deadline, Seconds round_trip = {}) {
  const Seconds slice = std::min(longest, longest_await(round_trip));
  try {
    store.wait_for(keys::numbered(keys::kManifests, version), slice,
                   deadline.within(slice + kLongestSilence / 4));
  } catch (const StoreError&) {
    // The caller's next look reports it, if it lasts.
  } catch (const TimeoutError&) {
    // The check says what was waited for.
  }
  deadline.check("waiting for version " + std::to_string(version));
}

// The version once it exists, or the newest. Throws NotFoundError while there is no stream.
inline ManifestPtr await_manifest(StreamReader& reader, std::optional<std::uint64_t> version,
                                  const Deadline& deadline) {
  const Deadline patience = deadline.for_waiting();
  while (true) {
    const ManifestPtr head =
        with_retries(deadline, [&](bool) { return reader.require_head(deadline); });
    if (version <= head->version) {
      return with_retries(deadline, [&](bool) {
        return reader.manifest(version.value_or(head->version), deadline);
      });
    }
    await_version(reader.store(), version.value(), patience.remaining(), patience);
  }
}

}  // namespace sparsesync
