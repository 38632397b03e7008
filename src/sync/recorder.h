#pragma once

#include <deque>
#include <memory>

#include "backend/change_log.h"
#include "delta/encoder.h"
#include "sync/sender.h"

namespace sparsesync {

Casting casting_for(const PublisherOptions& options);

// The half of a Publisher that reads the trainer's weights. It can tell what they were at the last
// read, from a snapshot or from the tracker's log, and can go back over versions that may still
// fail. Calls that take a Work are collective.
class Recorder {
 public:
  explicit Recorder(const PublisherOptions& options);
  ~Recorder() { release_tracker(); }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // Keeps the tracker's own calls out. It is needed for every call below, but not by a destructor.
  [[nodiscard]] std::unique_ptr<Turnstile::Turn> take_turn(const Deadline& deadline);

  // The weights as last read. Without a snapshot, only the call that read them may use them.
  [[nodiscard]] const std::shared_ptr<Edition>& edition() const { return edition_; }
  [[nodiscard]] const std::shared_ptr<const Division>& division() const { return division_; }
  [[nodiscard]] bool has_snapshot() const { return snapshot_ != nullptr; }

  // Learns the dtypes of a base without reading its weights.
  void learn_base(const Source& base);
  // Version 0, where the stream is still empty.
  void read_base(Source& base, Work& work);

  // Comes before each read. If the ranks' shares have changed, it forgets the last read.
  void share_out(const Source& weights, Work& work);
  // Moves on to `weights`, and returns the change. It returns nothing if the snapshot turns out not
  // to have held what it should. `upload`, if there is one, gets each bucket at once.
  std::optional<EncodedDelta> record_change(Source& weights, std::unique_ptr<Upload> upload,
                                            Work& work);
  // Starts afresh. `stream` is the stream's schema, if it has one: with `full` the weights may
  // depart from it.
  void start_from(Source& weights, const Schema* stream, bool full, Work& work);

  // Each gives what has come up since it was last called.
  DeviceUse take_tracker_use();
  std::string take_warning();

  // Goes back to the weights of this digest. False if it never read them.
  bool return_to(const std::string& digest);
  // Keeps the means to go back over the newest `steps` changes only.
  void forget_all_but(std::size_t steps);
  void clear();
  void release_tracker();

 private:
  struct Step {
    explicit Step(TensorDigests digests) : digests_before(std::move(digests)) {}

    std::optional<SnapshotStep> of_snapshot;
    ChangeLog::Pages tracked;
    TensorDigests digests_before;
  };

  [[nodiscard]] Expectation expect(const Schema* schema) const;
  [[nodiscard]] bool honours_dtype(const Schema& schema) const;
  [[nodiscard]] bool fits(const Source& weights, const Schema& schema) const;
  EncodedDelta encode_step(Source& weights, EncodeOptions how, std::unique_ptr<Upload> upload,
                           Work& work);
  EncodedDelta encode_tracked(Source& weights, std::unique_ptr<Upload> upload, Work& work);
  void take_snapshot(Source& weights, const SurveyOptions& how, Work& work);
  void take_back_last_step();

  const PublisherOptions& options_;
  ChangeLog* log_ = nullptr;
  std::optional<Schema> base_schema_;
  std::shared_ptr<const Division> division_;  // Null for a lone rank with a snapshot.
  std::shared_ptr<Edition> edition_;
  std::shared_ptr<Snapshot> snapshot_;  // The same object, unless that is live.
  std::deque<Step> steps_;
  std::vector<std::size_t> suspects_;  // The tensors that the tracker missed last time.
};

}  // namespace sparsesync
