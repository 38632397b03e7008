#pragma once

#include <deque>

#include "base/fail.h"
#include "simulation/flaky_store.h"
#include "simulation/simulation.h"
#include "sparsesync/sparsesync.h"

namespace sparsesync::test {

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) fail<std::logic_error>(format, std::forward<Args>(args)...);
}

// Runs `act` for each rank at once. If several throw, the gravest failure is the one thrown.
void on_each_rank(std::size_t ranks, const std::function<void(int rank)>& act);

// What the processes of one simulated run share: its settings, and what was really published.
struct World {
  World(std::uint64_t seed, const std::filesystem::path& saved_base);

  bool one_in(std::uint64_t n) { return random() % n == 0; }
  // With a timeout half of the time, until the network is healed.
  CallOptions call();
  // The attempt that became a version. It goes by the metadata, so that no digest is trusted.
  std::size_t attempt_of(std::uint64_t version);
  Model& weights_of(std::uint64_t version) { return attempts.at(attempt_of(version)); }

  // What a worker that reports the version may hold: its weights, or those that a restore took
  // back.
  std::vector<Model*> histories_of(std::uint64_t version);

  void back_up();
  // Puts the store back as it was then. A partial copy lacks some objects.
  void restore(bool is_partial);

  Random random;
  std::shared_ptr<Scheduler> scheduler;
  std::shared_ptr<Store> truth;
  FlakyNetwork network;
  std::uint64_t keep = 1 + random() % 4;
  bool has_busy_operator = one_in(2);  // Without one, it is the publisher that writes the anchors.
  bool has_groups = one_in(3);
  bool has_async_publishes = one_in(2);
  bool has_cuts = one_in(2);
  bool is_always_cut = has_cuts && one_in(2);  // Only then can a worker hold just a slice.
  bool has_spans = one_in(2);
  bool has_restores = one_in(3);
  PublisherOptions publisher_options;
  std::map<std::string, Buffer> backup;
  std::multimap<std::uint64_t, std::size_t> taken_back;  // From a version to its attempts.
  bool was_restored = false;
  bool has_gaps = false;

  std::deque<Model> attempts{simulated_base()};       // The weights of every call to publish.
  std::map<std::uint64_t, std::size_t> acknowledged;  // From a version to its attempt.
  Tally tally;
};

}  // namespace sparsesync::test
