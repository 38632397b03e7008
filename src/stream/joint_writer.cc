#include "stream/joint_writer.h"

#include "base/fail.h"
#include "stream/keys.h"
#include "stream/planner.h"
#include "stream/retry.h"

namespace sparsesync {

JointWriter::JointWriter(StreamReader& reader, bool resume, Work& work) : reader_(reader) {
  if (work.team.leads()) leader_.emplace(reader, resume, work.deadline);
  share_tip(work);
  const std::uint64_t epoch = work.team.leaders(leader_ ? leader_->epoch() : 0, work.deadline);
  if (leader_) return;
  with_retries(work.deadline, [&](bool) {
    if (reader.get_record(keys::numbered(keys::kEpochs, epoch), work.deadline)) return;
    fail<StoreError>("{} is not the store that rank 0 writes to. Choose one that all ranks share.",
                     quote(reader.store().name()));
  });
}

void JointWriter::share_tip(Work& work) {
  if (leader_) tip_ = leader_->tip();
  if (work.team.is_alone()) return;
  Buffer message;
  if (leader_ && tip_) {
    put_varint(message, tip_->version);
    put_varint(message, tip_->checksum);
    put_bytes(message, make_record(*tip_));
  }
  message = work.team.leaders(std::move(message), work.deadline);
  if (leader_ || message.empty()) return;
  WireReader reader(message, kRankMessage);
  const std::uint64_t version = reader.varint();
  const std::uint64_t checksum = reader.varint();
  Manifest tip = parse_manifest(reader.rest(), version, kRankMessage);
  tip.checksum = checksum;  // Another release may have spelt the stored record differently.
  tip_ = std::make_shared<const Manifest>(std::move(tip));
  reader_.set_head(tip_);
}

Attempt JointWriter::start_attempt(bool is_delta, Work& work) {
  const std::uint64_t id =
      leader_ ? leader_->start_attempt(is_delta, work.deadline.runtime()).id : 0;
  return {next_version(), false, work.team.leaders(id, work.deadline)};
}

void JointWriter::settle(Work& work) {
  if (leader_) leader_->settle(work.deadline);
  share_tip(work);
}

void JointWriter::require_in_charge(Work& work) {
  if (leader_) leader_->require_in_charge(work.deadline);
  share_tip(work);
}

bool JointWriter::commit(const std::function<Manifest()>& finish, const Schema& schema,
                         Upload& upload, Work& work) {
  upload.await_ranks(work);
  bool has_won = false;
  if (leader_) {
    const Manifest manifest = finish();
    has_won = leader_->commit(manifest, replay_cost(manifest.payload.bytes, schema), upload,
                              work.deadline);
  }
  has_won = work.team.any(has_won, work.deadline);
  upload.set_kept(has_won);
  share_tip(work);
  return has_won;
}

}  // namespace sparsesync
