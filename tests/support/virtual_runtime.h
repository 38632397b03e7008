#pragma once

#include <mutex>
#include <random>

#include "sparsesync/runtime.h"

namespace sparsesync::test {

// A clock that moves only when someone sleeps, and seeded randomness.
class VirtualRuntime final : public Runtime {
 public:
  explicit VirtualRuntime(std::uint64_t seed = 0) : random_(seed) {}

  Seconds wall_time() override { return now(); }
  Seconds now() override {
    const std::lock_guard lock(mutex_);
    return now_;
  }
  void sleep(Seconds duration) override {
    const std::lock_guard lock(mutex_);
    now_ += std::max(duration, Seconds(1e-6));
  }
  std::uint64_t random() override {
    const std::lock_guard lock(mutex_);
    return random_();
  }

 private:
  std::mutex mutex_;
  Seconds now_{0};
  std::mt19937_64 random_;
};

}  // namespace sparsesync::test
