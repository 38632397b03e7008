#pragma once

#include <functional>
#include <map>
#include <memory>

#include "simulation/scheduler.h"
#include "sparsesync/group.h"
#include "sparsesync/store.h"

namespace sparsesync::test {

// Ends the process that made the request. Nothing in the library handles it.
struct Killed {};

// A store, and groups of ranks, behind a bad network. Everything that it does follows from the
// seed.
class FlakyNetwork {
 public:
  FlakyNetwork(std::shared_ptr<Store> truth, Scheduler& scheduler, Random& random);

  // One process's connection. After Killed, every request on it throws that again.
  std::shared_ptr<Store> connect();
  // A Group for each rank. A lone rank gets null.
  std::vector<std::shared_ptr<Group>> make_group(int ranks);
  // Lands what is still on its way, and makes no more faults.
  void heal();
  void land_all() { land_until(Seconds::max()); }
  [[nodiscard]] bool is_healed() const { return is_healed_; }
  [[nodiscard]] const std::map<std::string, std::uint64_t>& events() const { return counts_; }
  // The object did not exist before this time.
  [[nodiscard]] Seconds first_request_to_write(const std::string& key) const {
    return first_writes_.at(key);
  }

 private:
  class Link;
  class Rank;

  // An object that was written, but that readers see as absent or cut short for a while.
  struct Veil {
    Seconds until;
    bool is_torn = false;
  };

  bool strikes(const std::string& fault);
  void delay(Seconds duration, const Deadline& deadline, const void* unless = nullptr);
  Seconds soon();
  void land_until(Seconds time);

  std::shared_ptr<Store> truth_;
  Scheduler& scheduler_;
  Random& random_;
  int parallel_transfers_;
  Seconds distance_{random_() % 6 == 0 ? 0.011 : 0};  // Readers guess more at a distant store.
  bool is_healed_ = false;
  std::map<std::string, std::uint64_t> per_mille_;
  std::map<std::string, std::uint64_t> counts_;
  std::multimap<Seconds, std::function<void()>> on_their_way_;
  std::map<std::string, Veil> veils_;
  std::map<std::string, Seconds> first_writes_;
};

}  // namespace sparsesync::test
