#include "stream/broadcast.h"

#include "base/fail.h"
#include "base/raw.h"
#include "base/waiting.h"
#include "base/wire.h"
#include "store/builtin.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

constexpr Seconds kPauseWhenClosed{0.05};

enum Action : std::uint8_t { kPut = 'P', kRemove = 'R' };

bool is_side_data(const std::string& key) {
  const std::optional<Attempt> attempt = keys::attempt_of(key);
  return attempt && attempt->is_side;
}

// A worker in step needs no anchor that is added later, and it would cost each a model's memory.
bool is_for_workers(const std::string& key) {
  return !is_side_data(key) && key != keys::kIndex && key != keys::kSpanList &&
         !key.starts_with(keys::kAnchors) && !key.starts_with(keys::kEpochs);
}

void forget_old_versions(Store& memory, const std::string& new_key, std::uint64_t keep) {
  const std::optional<std::uint64_t> newest = keys::version_of(new_key);
  if (!new_key.starts_with(keys::kManifests) || !newest || *newest < keep) return;
  for (const ObjectInfo& object : memory.list(keys::kData, Deadline())) {
    const std::optional<std::uint64_t> version = keys::version_of(object.key);
    if (version && *version <= *newest - keep) memory.remove(object.key, Deadline());
  }
}

class Broadcaster final : public Store {
 public:
  Broadcaster(Broadcast broadcast, BroadcastOptions options)
      : broadcast_(std::move(broadcast)),
        options_(std::move(options)),
        record_(options_.fallback ? options_.fallback : make_memory_store(options_.name)) {
    require_valid_keep(options_.keep);
  }

  [[nodiscard]] std::string name() const override { return record_->name(); }
  [[nodiscard]] int parallel_transfers() const override {
    return std::max(record_->parallel_transfers(), 1);
  }

  std::optional<Buffer> get(const std::string& key, ByteRange range,
                            const Deadline& deadline) override {
    return record_->get(key, range, deadline);
  }

  void put(const std::string& key, Bytes content, const Deadline& deadline) override {
    if (!options_.fallback && is_side_data(key)) return;  // Nobody could ever read it.
    record_->put(key, content, deadline);
    tell(kPut, key, content, deadline);
  }

  bool create(const std::string& key, Bytes content, const Deadline& deadline) override {
    if (!record_->create(key, content, deadline)) return false;
    tell(kPut, key, content, deadline);
    if (!options_.fallback) forget_old_versions(*record_, key, options_.keep);
    return true;
  }

  std::vector<ObjectInfo> list(const std::string& folder, const Deadline& deadline) override {
    return record_->list(folder, deadline);
  }

  void remove(const std::string& key, const Deadline& deadline) override {
    record_->remove(key, deadline);
    tell(kRemove, key, {}, deadline);
  }

 private:
  void tell(Action action, const std::string& key, Bytes content, const Deadline& deadline) {
    if (!is_for_workers(key)) return;
    Buffer message{action};
    put_sized(message, bytes_of(key));
    put_bytes(message, content);
    try {
      broadcast_(std::move(message), deadline);
    } catch (const StoreError&) {
      if (!options_.fallback) throw;
    }
  }

  const Broadcast broadcast_;
  const BroadcastOptions options_;
  const std::shared_ptr<Store> record_;
};

}  // namespace

std::shared_ptr<Store> make_broadcaster(Broadcast broadcast, BroadcastOptions options) {
  return std::make_shared<Broadcaster>(std::move(broadcast), std::move(options));
}

BroadcastReceiver::BroadcastReceiver(BroadcastOptions options)
    : options_(std::move(options)), memory_(make_memory_store(options_.name)) {
  require_valid_keep(options_.keep);
}

void BroadcastReceiver::deliver(Bytes message) {
  WireReader reader(message, "a broadcast");
  const auto action = reader.fixed<std::uint8_t>();
  const std::string key(text_of(reader.sized()));
  if ((action != kPut && action != kRemove) || !is_valid_key(key)) {
    reader.reject("something else uses its process group");
  }
  if (action == kRemove) return memory_->remove(key, Deadline());
  memory_->put(key, reader.rest(), Deadline());
  forget_old_versions(*memory_, key, options_.keep);
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void BroadcastReceiver::close(std::string why) {
  const std::lock_guard lock(mutex_);
  why_closed_ = std::move(why);
  changed_.notify_all();
}

int BroadcastReceiver::parallel_transfers() const {
  return options_.fallback ? std::max(options_.fallback->parallel_transfers(), 1) : 1;
}

std::optional<Buffer> BroadcastReceiver::get(const std::string& key, ByteRange range,
                                             const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const bool is_closed = why_closed_.has_value();
  lock.unlock();
  // Once the broadcast is over, another run may take the fallback's location.
  const bool may_be_stale = is_closed && options_.fallback && key.starts_with(keys::kManifests);
  std::optional<Buffer> bytes = may_be_stale ? std::nullopt : memory_->get(key, range, deadline);
  if (bytes) return bytes;
  if (options_.fallback) return options_.fallback->get(key, range, deadline);
  if (!is_closed || !key.starts_with(keys::kManifests)) return std::nullopt;
  // The first look may end at a version that did arrive. The next must not pass for "nothing new".
  lock.lock();
  if (missed_.insert(key).second) return std::nullopt;
  fail<StoreError>(
      "no later version can come from {}: {}. Start every rank again, or give the broadcast a "
      "fallback store.",
      quote(name()), printable(why_closed_.value()));
}

void BroadcastReceiver::wait_for(const std::string& key, Seconds longest,
                                 const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return why_closed_ || memory_->get(key, {}, deadline); };
  wait_at_most(longest, changed_, lock, has_news, deadline, "waiting for a new version");
  if (!why_closed_) return;
  lock.unlock();
  if (options_.fallback) return options_.fallback->wait_for(key, longest, deadline);
  deadline.sleep(std::min(longest, kPauseWhenClosed), "waiting for a new version");
}

}  // namespace sparsesync
