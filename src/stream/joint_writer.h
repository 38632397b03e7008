#pragma once

#include <functional>

#include "stream/writer.h"

namespace sparsesync {

// A StreamWriter on the leading rank, whose findings every rank gets. Calls that take a Work are
// collective.
class JointWriter {
 public:
  // Throws StoreError unless every rank sees the leader's store.
  JointWriter(StreamReader& reader, bool resume, Work& work);

  [[nodiscard]] const ManifestPtr& tip() const { return tip_; }
  [[nodiscard]] std::uint64_t next_version() const { return tip_ ? tip_->version + 1 : 0; }

  Attempt start_attempt(bool is_delta, Work& work);
  void settle(Work& work);
  void require_in_charge(Work& work);
  // Once every rank's buckets are stored, the leader calls `finish` for the manifest.
  bool commit(const std::function<Manifest()>& finish, const Schema& schema, Upload& upload,
              Work& work);

 private:
  void share_tip(Work& work);

  StreamReader& reader_;
  std::optional<StreamWriter> leader_;
  ManifestPtr tip_;
};

}  // namespace sparsesync
