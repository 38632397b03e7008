#pragma once

#include <functional>
#include <map>
#include <memory>

#include "sparsesync/store.h"
#include "support/model.h"

namespace sparsesync::test {

// Ends the process that made the request. Nothing in the library handles it.
struct Killed {};

// A store behind a bad network. Everything that it does follows from the seed.
class FlakyNetwork {
 public:
  FlakyNetwork(std::shared_ptr<Store> truth, Runtime& runtime, Random& random);

  // Called between any two requests, so that other processes can act in the middle of a call.
  std::function<void()> interleave;

  // One process's connection. After Killed, every request on it throws that again.
  std::shared_ptr<Store> connect();
  // Lands what is still on its way, and makes no more faults.
  void heal();
  [[nodiscard]] bool is_healed() const { return is_healed_; }
  [[nodiscard]] const std::map<std::string, std::uint64_t>& faults() const { return counts_; }

 private:
  class Link;

  // An object that was written, but that readers see as absent or cut short for a while.
  struct Veil {
    Seconds until;
    bool is_torn = false;
  };

  bool strikes(const std::string& fault);
  Seconds soon();
  void land_until(Seconds time);

  std::shared_ptr<Store> truth_;
  Runtime& runtime_;
  Random& random_;
  bool is_healed_ = false;
  std::map<std::string, std::uint64_t> per_mille_;
  std::map<std::string, std::uint64_t> counts_;
  std::multimap<Seconds, std::function<void()>> on_their_way_;
  std::map<std::string, Veil> veils_;
};

}  // namespace sparsesync::test
