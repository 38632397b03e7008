#pragma once

#include "sync/live_weights.h"

namespace sparsesync {

// An update whose commit and undo happen on every rank or on none.
class PreparedUpdate final : public Update {
 public:
  // `undoable` holds for every rank.
  PreparedUpdate(std::shared_ptr<LiveWeights> live, StagedVersion staged, std::uint64_t bytes,
                 bool undoable, const DeviceUse& device_use);

  [[nodiscard]] const UpdateInfo& info() const override { return info_; }
  void commit(const CallOptions& call) override;
  void undo(const CallOptions& call) override;

  // For a caller that has the turn, and whose ranks have met.
  void commit_in_turn(const CallOptions& call, Work& work);

 private:
  void require_newest(std::string_view verb) const;
  void write(Direction direction, const CallOptions& call, Work& work);

  std::shared_ptr<LiveWeights> live_;
  std::unique_ptr<Staged> staged_;
  std::optional<Holding> before_;
  Holding after_;
  std::uint64_t generation_;
  UpdateInfo info_;
  std::function<void(Holding&)> load_;
  bool reads_mirror_;  // Again, as it commits.
  bool is_committed_ = false;
};

}  // namespace sparsesync
