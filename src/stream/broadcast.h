#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>

#include "sparsesync/store.h"

// A stream that is pushed into each worker's memory, over a channel that somebody else provides.
namespace sparsesync {

struct BroadcastOptions {
  std::string name;
  std::uint64_t keep = 0;  // How many versions stay in memory.
  // Holds the whole stream, for whatever a worker has missed. It may be null.
  std::shared_ptr<Store> fallback;
};

// Gives a message to every worker, or throws StoreError. Any thread may call.
using Broadcast = std::function<void(Buffer message, const Deadline&)>;

// The publisher's side.
std::shared_ptr<Store> make_broadcaster(Broadcast broadcast, BroadcastOptions options);

// A worker's side.
class BroadcastReceiver final : public Store {
 public:
  explicit BroadcastReceiver(BroadcastOptions options);

  // Throws CorruptError for what is no message.
  void deliver(Bytes message);
  // No more will come.
  void close(std::string why);

  [[nodiscard]] std::string name() const override { return options_.name; }
  [[nodiscard]] int parallel_transfers() const override;
  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override;
  void wait_for(const std::string& key, Seconds longest, const Deadline& deadline) override;

 private:
  const BroadcastOptions options_;
  const std::shared_ptr<Store> memory_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> why_closed_;
  std::set<std::string> missed_;
};

}  // namespace sparsesync
