#pragma once

#include <optional>
#include <vector>

#include "emulator/emulator.h"
#include "support/model.h"

namespace sparsesync::test {

// Makes the library open the emulated driver.
void use_emulator();

// A device's number, or the host.
using Where = std::optional<int>;
inline constexpr Where kOnHost = std::nullopt;
inline constexpr Where kOnDevice = 0;

// Shards of host memory, or else copies of them on an emulated device, with the same strides, ties
// and alignment. Each allocation ends with its last cell. The host memory must outlive this.
class Placed {
 public:
  Placed(std::vector<Shard> shards, Where where);
  Placed(Model& model, Where where) : Placed(model.shards(), where) {}
  ~Placed();
  Placed(const Placed&) = delete;
  Placed& operator=(const Placed&) = delete;

  [[nodiscard]] const std::vector<DeviceShard>& shards() const { return shards_; }
  [[nodiscard]] const std::shared_ptr<Target>& target() const { return target_; }
  [[nodiscard]] void* stream() const { return stream_; }

  // Queues a copy of the host memory as it is now, as a trainer queues its step.
  Target& push();
  // Waits for the stream, and copies the device's memory back.
  void pull();

 private:
  struct Span {
    std::uint8_t* begin;
    std::uint8_t* end;
    void* allocation = nullptr;

    [[nodiscard]] std::size_t lead() const { return reinterpret_cast<std::uintptr_t>(begin) % 16; }
  };

  std::vector<Span> spans_;
  void* stream_ = nullptr;
  std::vector<DeviceShard> shards_;
  std::shared_ptr<Target> target_;
};

// Sets the emulator's settings for as long as it lives.
class EmulatorSettings {
 public:
  explicit EmulatorSettings(emulator::Settings settings) {
    emulator::settings() = std::move(settings);
  }
  ~EmulatorSettings() { emulator::settings() = {}; }
  EmulatorSettings(const EmulatorSettings&) = delete;
  EmulatorSettings& operator=(const EmulatorSettings&) = delete;
};

}  // namespace sparsesync::test
