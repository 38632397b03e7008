#include "subscribe/state.h"

#include "base/fail.h"
#include "base/hash.h"

namespace sparsesync {
namespace {

fs::path mirror_folder(const Store& store, const SubscriberOptions& options) {
  if (options.cache_dir)
    return *options.cache_dir / ("mirror-" + to_hex(hash64(bytes_of(store.name()))));
  return fs::absolute(default_temporary_folder()) /
         ("sparsesync-mirror-" + to_hex(system_runtime()->random()));
}

}  // namespace

SubscriberState::SubscriberState(std::shared_ptr<Store> store, std::shared_ptr<Target> target,
                                 SubscriberOptions chosen)
    : options(std::move(chosen)),
      weights(std::move(target)),
      client(std::make_shared<StreamClient>(store, open_base(options.base), options.cache_dir)) {
  require_thread_count(options.threads);
  if (!weights) fail<std::invalid_argument>("the weights are null");
  if (options.only && options.only->empty()) {
    fail<std::invalid_argument>("'only' is empty. Leave it out to follow every tensor");
  }
  auto* loader = dynamic_cast<Loader*>(weights.get());
  if (loader == nullptr && !(options.group && options.group->size() > 1 && options.cache_dir))
    return;

  const fs::path folder = mirror_folder(*store, options);
  mirror.emplace(
      std::move(store), folder,
      MirrorSyncOptions{options.base, options.patch_bytes, options.threads, !options.cache_dir});
  if (loader != nullptr) engine.emplace(*weights, *loader);
}

LiveOptions SubscriberState::live_options(Coverage coverage) const {
  return {{"the stream", "the worker",
           "Give the worker the trainer's model, or name a subset in 'only'. If you passed a "
           "Hugging Face state_dict(), pass its module.",
           "Load the worker in the stream's dtypes, or start the stream with the worker's."},
          options.only,
          options.patch_bytes,
          coverage};
}

std::optional<std::uint64_t> SubscriberState::version() const {
  const std::lock_guard lock(version_mutex_);
  return version_;
}

void SubscriberState::set_position(std::optional<Position> position) {
  position_ = std::move(position);
  lost_.reset();
  const std::lock_guard lock(version_mutex_);
  version_ = position_ ? std::optional(position_->manifest->version) : std::nullopt;
}

void SubscriberState::invalidate(std::vector<std::string> overwritten) {
  ++generation;
  if (!position_) return;
  LostVersion lost{position_->manifest, std::move(overwritten)};
  set_position(std::nullopt);
  lost_ = std::move(lost);
}

}  // namespace sparsesync
