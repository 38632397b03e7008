#pragma once

#include <deque>
#include <memory>

#include "sync/sender.h"

namespace sparsesync {

Casting casting_for(const PublisherOptions& options);

// The half of a Publisher that reads the trainer's weights. It keeps the snapshot, and what takes
// the snapshot back over the versions that may still fail.
class Recorder {
 public:
  explicit Recorder(const PublisherOptions& options) : options_(options) {}

  [[nodiscard]] const std::shared_ptr<Snapshot>& snapshot() const { return snapshot_; }

  // Version 0, where the stream is still empty.
  void copy_base(Source& base, Work& work);
  // Learns the dtypes of a base without reading its weights.
  void learn_base(const Source& base);

  // Moves the snapshot on to `weights`, and returns the change. It returns nothing if the snapshot
  // turns out not to have held what it should. `upload`, if there is one, gets each bucket at once.
  std::optional<EncodedDelta> record_change(Source& weights, std::unique_ptr<Upload> upload,
                                            Work& work);
  // Replaces the snapshot. `stream` is the stream's schema, if it has one: with `full` the weights
  // may depart from it.
  void copy(Source& weights, const Schema* stream, bool full, Work& work);

  // Takes the snapshot back to the weights of this digest. False if it never held them.
  bool return_to(const std::string& digest);
  // Keeps the means to go back over the newest `steps` changes only.
  void forget_all_but(std::size_t steps);
  void clear();

 private:
  struct Step {
    Step(const std::optional<fs::path>& folder, TensorDigests digests)
        : undo(folder), digests_before(std::move(digests)) {}

    UndoLog undo;
    TensorDigests digests_before;
  };

  [[nodiscard]] Expectation expect(const Schema* schema) const;
  [[nodiscard]] bool honours_dtype(const Schema& schema) const;
  [[nodiscard]] bool fits(const Source& weights, const Schema& schema) const;
  void take_back_last_step();

  const PublisherOptions& options_;
  std::optional<Schema> base_schema_;
  std::shared_ptr<Snapshot> snapshot_;
  std::deque<Step> steps_;
};

}  // namespace sparsesync
