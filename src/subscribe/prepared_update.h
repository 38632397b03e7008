#pragma once

#include "base/bus_meter.h"
#include "subscribe/preparation.h"

namespace sparsesync {

// An update whose commit and undo happen on every rank or on none.
class PreparedUpdate final : public Update {
 public:
  // `info` has what the preparing has cost, and whether every rank can undo it.
  PreparedUpdate(std::shared_ptr<SubscriberState> state, Preparation prepared, UpdateInfo info);

  [[nodiscard]] const UpdateInfo& info() const override { return info_; }
  void commit(const CallOptions& options) override;
  void undo(const CallOptions& options) override;

  // For a caller that has the state's mutex, and whose ranks have begun the call.
  void commit_locked(const CallOptions& options, GroupCall& call);

 private:
  // Throws ConflictError if the copy that the commit reads has moved on.
  [[nodiscard]] MirrorLock hold_copy() const;
  [[nodiscard]] std::shared_ptr<TensorReader> open_tensors(const CallOptions& options) const;
  void load_engine(const CallOptions& options);
  void require_newest(std::string_view verb) const;
  void write(Direction direction, const CallOptions& options, GroupCall& call);

  std::shared_ptr<SubscriberState> state_;
  Preparation prepared_;
  std::optional<Position> before_;
  std::uint64_t generation_;
  UpdateInfo info_;
  bool is_committed_ = false;
};

}  // namespace sparsesync
