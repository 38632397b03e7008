#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "delta/pending_write.h"
#include "delta/position.h"
#include "delta/tile_source.h"

namespace sparsesync {

// The sums that one pass found on this rank.
struct PassSums {
  std::vector<PartSum> live;
  std::optional<std::vector<PartSum>> result;  // Absent if it only measured.
};

// What the sums of all the ranks add up to.
struct PassDigests {
  TensorDigests live;
  std::optional<TensorDigests> result;
};

struct BuildOptions {
  std::optional<Position> expected;
  // To start with the replay is to trust the expected digests until that pass has checked them.
  BuildPass first_pass = BuildPass::kReplay;
  BuildPass last_pass = BuildPass::kReplay;
  // Where a patch goes that passes its budget, so that the write has nothing to decode. Without it,
  // and for a first load, the write replays the chain again.
  std::optional<fs::path> spill_folder;
};

// For a version of a stream. A retry trusts nothing, and tries everything.
BuildOptions build_options_for(const Manifest& target, std::optional<Position> expected,
                               bool is_retry);

// Takes weights, whatever they hold, to a verified update, and writes nothing. The caller runs
// passes until it is done, and verifies each with the sums of all the ranks.
class UpdateBuilder {
 public:
  // The source must outlive this.
  UpdateBuilder(std::shared_ptr<const LiveWeights> live, TileSource& source, BuildOptions options);

  [[nodiscard]] bool is_done() const { return is_done_; }
  PassSums run_pass(CallContext& context);
  // The tensors that the pass was about, which have not reached their digests yet.
  [[nodiscard]] const std::vector<std::size_t>& open_tensors() const { return open_; }
  [[nodiscard]] const LiveWeights& live() const { return *live_; }
  void verify(const PassDigests& found);

  // The tensors that were found not to hold the expected position, even if no update follows.
  [[nodiscard]] const std::vector<std::string>& overwritten() const { return overwritten_; }
  // Whether most of the cells come from an anchor or the base.
  [[nodiscard]] bool loads_most() const { return loads_most_; }
  // Of the passes, without their waits for the source.
  [[nodiscard]] Seconds computing_time() const { return computing_time_; }
  // What the live weights were last found to have, and what they will have after the update.
  [[nodiscard]] const TensorDigests& live_digests() const { return live_digests_; }
  [[nodiscard]] Position position_after(ManifestPtr version) const;

  // Works out again what the passes made of some tensors. Any thread calls visit(tensor, cells).
  void visit_results(const std::set<std::size_t>& tensors,
                     const std::function<void(std::size_t, Bytes)>& visit,
                     CallContext& context) const;
  // Throws CorruptError if a tensor has not reached its digest.
  PendingWrite finish();

 private:
  Chain begin_pass(std::vector<std::size_t> tensors, CallContext& context);
  PassSums replay(Chain chain, std::vector<Part> parts, CallContext& context);
  void plan_patch(const Chain& chain, std::span<const Part> parts);
  template <typename Act>
  auto timed(CallContext& context, Act act);
  void forget(const std::vector<std::size_t>& tensors);
  void close_reached(const TensorDigests& reached);

  std::shared_ptr<const LiveWeights> live_;
  TileSource& source_;
  BuildOptions options_;
  BuildPass pass_;
  bool is_done_ = false;
  std::vector<std::string> overwritten_;
  bool loads_most_ = false;
  Seconds computing_time_{0};
  std::vector<std::size_t> open_;
  TensorDigests live_digests_;
  TensorDigests reached_digests_;
  Patch patch_;
  std::vector<PendingWrite::Replay> replays_;  // One for each pass.
};

// For weights that no other rank shares.
PassDigests add_up_alone(PassSums sums, const UpdateBuilder& builder);
// All the passes for such weights, where nothing is to be done between them.
void run_passes(UpdateBuilder& builder, CallContext& context);

// The update that takes whole weights along a chain. Throws CorruptError if it leads elsewhere.
PendingWrite build_update(Target& weights, const Chain& chain,
                          std::optional<std::uint64_t> patch_bytes, CallContext& context);

}  // namespace sparsesync
