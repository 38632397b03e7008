#pragma once

#include <utility>

namespace sparsesync {

// Runs `act` when its scope ends, by a return or by an exception. It must not throw.
template <typename Act>
class [[nodiscard]] ScopeExit {
 public:
  explicit ScopeExit(Act act) : act_(std::move(act)) {}
  ~ScopeExit() { act_(); }
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;

 private:
  Act act_;
};

}  // namespace sparsesync
