#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace sparsesync {

// What some calls did with devices.
struct DeviceUse {
  std::uint64_t bus_bytes = 0;
  bool has_computed = false;

  DeviceUse& operator+=(const DeviceUse& other) {
    bus_bytes += other.bus_bytes;
    has_computed = has_computed || other.has_computed;
    return *this;
  }
  [[nodiscard]] const char* backend() const { return has_computed ? "cuda" : "host"; }
};

// While it lives, it measures the thread that made it and that thread's pools. It goes by the
// thread because copies happen inside Source::read, which knows nothing of the call that it serves.
class BusMeter {
 public:
  BusMeter() : outer_(std::exchange(current(), this)) {}
  ~BusMeter() { current() = outer_; }
  BusMeter(const BusMeter&) = delete;
  BusMeter& operator=(const BusMeter&) = delete;

  [[nodiscard]] DeviceUse use() const { return {bus_bytes_, has_computed_}; }

  static void count(std::uint64_t bytes) {
    if (current() != nullptr) current()->bus_bytes_ += bytes;
  }
  static void note_computing() {
    if (current() != nullptr) current()->has_computed_ = true;
  }

  // The calling thread's, or null.
  static BusMeter*& current() {
    thread_local BusMeter* meter = nullptr;
    return meter;
  }

 private:
  BusMeter* outer_;
  std::atomic<std::uint64_t> bus_bytes_ = 0;
  std::atomic<bool> has_computed_ = false;
};

}  // namespace sparsesync
