#pragma once

#include <memory>
#include <string>

#include "base/file.h"
#include "format/records.h"
#include "sparsesync/runtime.h"

namespace sparsesync {

// What becomes of the requests that are running when a server is paused.
enum class InFlight : std::uint8_t { kKeep, kAbort, kWait };

// A running inference server. One thread at a time may call.
class EngineServer {
 public:
  virtual ~EngineServer() = default;
  [[nodiscard]] virtual const std::string& url() const = 0;

  // False after a restart, or after something else has loaded weights.
  virtual bool still_has(const Manifest& version, const Deadline& deadline) = 0;
  // Does all that can be done while it serves.
  virtual void prepare(const Manifest& /*version*/, const Deadline& /*deadline*/) {}
  virtual void pause(const Deadline& deadline) = 0;
  // Switches the weights, clears the caches and labels the version.
  virtual void load(const Manifest& version, const Deadline& deadline) = 0;
  virtual void resume(const Deadline& deadline) = 0;

  // False from a load that may have left it between two versions, until one succeeds.
  [[nodiscard]] bool may_serve() const { return may_serve_; }

 protected:
  void set_may_serve(bool may_serve) { may_serve_ = may_serve; }

 private:
  bool may_serve_ = true;
};

// It needs the plug-in in sparsesync/vllm.
std::unique_ptr<EngineServer> open_vllm(const std::string& url, std::string key,
                                        InFlight in_flight);
// It reloads `mirror`, which the caller holds at the version during load().
std::unique_ptr<EngineServer> open_sglang(const std::string& url, std::string key,
                                          InFlight in_flight, const fs::path& mirror);

}  // namespace sparsesync
