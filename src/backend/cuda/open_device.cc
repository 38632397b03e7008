#include "backend/cuda/open_device.h"

#include <map>
#include <mutex>

#include "backend/choice.h"
#include "backend/cuda/self_check.h"
#include "base/bus_meter.h"

namespace sparsesync::cuda {
namespace {

struct Opened {
  std::unique_ptr<Device> device;
  std::string failure;
};

Opened try_to_open(int ordinal, bool is_emulated, const Allocator& allocator) {
  // The self-check's traffic is no version's.
  const BusMeter meter;
  Opened opened;
  try {
    opened.device = std::make_unique<Device>(load_driver(is_emulated), ordinal, allocator);
    check_against_host(*opened.device);
  } catch (const Error& error) {
    opened.failure = error.what();
  }
  return opened;
}

}  // namespace

Device& open_device(int ordinal, const Allocator& allocator) {
  static std::mutex mutex;
  // Never destroyed, because the driver may shut down first.
  static auto& all = *new std::map<std::pair<int, bool>, Opened>();
  const std::pair key(ordinal, backend_choice() == BackendChoice::kEmulated);
  const std::lock_guard lock(mutex);
  if (!all.contains(key)) all.emplace(key, try_to_open(ordinal, key.second, allocator));
  const Opened& opened = all.at(key);
  if (opened.failure.empty()) return *opened.device;
  fail<UnsupportedError>("sparsesync cannot compute on GPU {}: {}.", ordinal, opened.failure);
}

}  // namespace sparsesync::cuda
