#include "sparsesync/follower.h"

#include "follow/fleet.h"
#include "follow/rank.h"

namespace sparsesync {

class EngineRank::Impl : public Rank {
  using Rank::Rank;
};

EngineRank::EngineRank(std::function<std::shared_ptr<Subscriber>()> subscribe)
    : impl_(std::make_unique<Impl>(RankHooks{std::move(subscribe)})) {}

EngineRank::~EngineRank() {
  impl_->forget_weights();
}

std::string EngineRank::answer(const std::string& request) {
  return impl_->answer(request);
}

void EngineRank::set_memory(EngineMemory memory) {
  impl_->set_memory(memory);
}

void EngineRank::forget_weights() {
  impl_->forget_weights();
}

class Follower::Impl : public Fleet {
  using Fleet::Fleet;
};

Follower::Follower(std::shared_ptr<Store> store,
                   const std::vector<std::shared_ptr<EngineServer>>& servers,
                   const FollowerOptions& options)
    : impl_(std::make_shared<Impl>(std::move(store), FleetServers{servers}, options)) {}

std::uint64_t Follower::sync(std::optional<std::uint64_t> version, const CallOptions& call) {
  return impl_->sync(version, Deadline(call));
}

bool Follower::is_ready() const {
  return impl_->ready_version().has_value();
}

}  // namespace sparsesync
