#pragma once

#include <deque>
#include <memory>

#include "base/waiting.h"
#include "model/model_facts.h"
#include "publish/pending_version.h"
#include "sparsesync/publisher.h"

namespace sparsesync {

struct FreshStart {
  bool is_full = false;
  bool keeps_dtypes = false;  // Neither the base's nor the stream's are taken.
  const ModelFacts* facts = nullptr;
};

// Reads the trainer's weights, and encodes how they differ from its baseline: the weights as they
// were at the last read. It has those in a snapshot, or else from the tracker's log. It can take
// the baseline back over versions that may still fail.
class DeltaMaker {
 public:
  explicit DeltaMaker(const PublisherOptions& options);
  ~DeltaMaker() { release_tracker(); }
  DeltaMaker(const DeltaMaker&) = delete;
  DeltaMaker& operator=(const DeltaMaker&) = delete;

  // Keeps the tracker's own calls out. It is needed for every call below, but not by a destructor.
  [[nodiscard]] std::unique_ptr<CallLock> lock_tracker(const Deadline& deadline);

  // Null before the first read. Without a snapshot, only the call that read it may read it again.
  [[nodiscard]] std::shared_ptr<const DigestedWeights> baseline() const { return baseline_; }
  [[nodiscard]] const std::shared_ptr<const ShardAssignment>& assignment() const {
    return assignment_;
  }
  // Of the baseline. Null without a split.
  [[nodiscard]] const std::shared_ptr<const Cuts>& cuts() const { return cuts_; }
  // Of the baseline. It outlasts it, and holds none of its memory.
  [[nodiscard]] std::shared_ptr<const Schema> schema() const { return baseline_->shared_schema(); }
  [[nodiscard]] bool has_snapshot() const { return snapshot_ != nullptr; }

  // Learns the tensors of version 0 without reading its weights.
  void learn_base(Schema schema);
  // Makes it the baseline, for version 0.
  void read_base(Source& base, GroupCall& call);

  // Comes before each read. If the ranks' shares have changed, it drops the baseline.
  void assign(const Source& weights, GroupCall& call);
  // Moves the baseline on to `weights`, and returns the change. It returns nothing if the snapshot
  // turns out not to have held what it should. `sink`, if there is one, gets each bucket at once.
  std::optional<EncodedDelta> make_delta(Source& weights, const KeptBucketSink& sink,
                                         GroupCall& call);
  // Makes `weights` the baseline with no delta. `stream` is the stream's schema, if it has one,
  // from which the weights of a full version may depart.
  void start_from(Source& weights, const Schema* stream, const FreshStart& start, GroupCall& call);

  // Each gives what has come up since it was last called.
  DeviceUse take_tracker_use();
  std::string take_warning();

  // Takes the baseline back to the weights of this digest. False if it never was those.
  bool return_to(const std::string& digest);
  // Takes it back over the delta that was made last.
  void undo_last();
  // Keeps the means to go back over the newest `deltas` only.
  void forget_all_but(std::size_t deltas);
  void clear();
  void release_tracker();

 private:
  // What takes the baseline back over one delta.
  struct Undo {
    explicit Undo(TensorDigests digests) : digests_before(std::move(digests)) {}

    std::optional<UndoLog> of_snapshot;
    ChangeLog::Pages of_tracker;
    TensorDigests digests_before;
  };

  [[nodiscard]] ExpectedSchema expect(const Schema* schema) const;

  [[nodiscard]] bool fits(const Source& weights, const Schema& schema) const;
  void require_whole_model(const ExpectedSchema& expected) const;
  [[nodiscard]] std::shared_ptr<Snapshot> make_snapshot() const;
  void view_in_place(const Source& weights, const ExpectedSchema& expected, ModelDigests model);
  EncodedDelta encode_change(Source& weights, EncodeOptions how, const KeptBucketSink& sink,
                             GroupCall& call);
  EncodedDelta encode_tracked(Source& weights, const KeptBucketSink& sink, GroupCall& call);

  const PublisherOptions& options_;
  const Coverage coverage_;
  ChangeLog* log_ = nullptr;
  std::optional<Schema> base_schema_;
  std::shared_ptr<const ShardAssignment> assignment_;  // Null for a lone rank with a snapshot.
  std::shared_ptr<DigestedWeights> baseline_;
  std::shared_ptr<Snapshot> snapshot_;  // That the baseline reads, if it reads one.
  std::shared_ptr<const Cuts> cuts_;
  std::deque<Undo> undos_;
  std::vector<std::size_t> suspects_;  // The tensors that the tracker missed last time.
};

}  // namespace sparsesync
