#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "delta/chain_source.h"
#include "delta/part_sums.h"

namespace sparsesync {

// An update that is verified against the live weights before anything is written. Calls that take
// a Work are collective, and digests are those of what the ranks hold between them.
class Staged {
 public:
  struct Sums {
    std::vector<PartSum> live;
    std::vector<PartSum> result;
  };

  // Given `only`, other tensors are left alone. Throws MismatchError, worded by `sides`, unless the
  // target has the schema's tensors, and UnsupportedError if it is read-only.
  Staged(Target& target, std::shared_ptr<const Schema> schema, const Schema* only,
         const Sides& sides, std::optional<std::uint64_t> patch_bytes, Share share = Share::kWhole);
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;

  // The tensors to reach: those that are followed, on any rank.
  [[nodiscard]] const std::vector<std::size_t>& tensors() const { return tensors_; }
  // Whether this rank patches the tensor: it holds some of it, under the first name of its memory.
  [[nodiscard]] bool owns(std::size_t tensor) const {
    return layout_.holds(tensor) && !ties_.contains(tensor);
  }
  [[nodiscard]] std::vector<std::size_t> own(std::vector<std::size_t> tensors) const;
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::uint64_t budget_bytes() const { return budget_bytes_; }
  // Throws MismatchError if tensors that are tied here are to get different values.
  void require_ties_hold(const TensorDigests& wanted) const;

  // The digests of the followed tensors, and zero for the others.
  [[nodiscard]] TensorDigests measure(Work& work);

  // Replays some of tensors() without writing. Returns those that did not reach the chain's digest,
  // which may be added again. `tensors` ascend.
  std::vector<std::size_t> add(Chain chain, const std::vector<std::size_t>& tensors, Work& work,
                               const ReplayHooks& hooks = {});
  // The same in two halves, of which only the second is collective.
  void replay(Chain chain, const std::vector<std::size_t>& tensors, Work& work,
              const ReplayHooks& hooks = {});
  std::vector<std::size_t> verify(const std::vector<std::size_t>& tensors, Work& work);
  // Instead of those: takes what this rank holds from weights that the caller has verified.
  Sums take_from(std::shared_ptr<const Base> copy, bool is_near, Work& work);
  // As add() last found them, and zero for the others.
  [[nodiscard]] const TensorDigests& live_digests() const { return live_digests_; }

  [[nodiscard]] std::vector<std::size_t> changed_tensors() const;
  [[nodiscard]] bool is_undoable() const { return undoable_; }
  [[nodiscard]] const std::vector<BlockPatch>& patches() const { return patch_.on_host(); }

  // Neither stops for a deadline. If an undoable write fails, it is taken back.
  void commit(int threads);
  void undo(int threads);

 private:
  struct Leg {
    Chain chain;
    std::vector<Part> parts;
    std::vector<Sum> sums;  // Of the results.
  };

  [[nodiscard]] bool overlaps(std::size_t tensor) const;
  [[nodiscard]] std::uint64_t least_patch_bytes(const Chain& chain, const Part& part,
                                                const ReplayHooks& hooks) const;
  template <typename Predicate>
  void drop_patches_of(Predicate is_dropped);
  void give_up_patches();
  Sums make_patches(const Chain& chain, std::span<const Part> parts, Work& work,
                    const ReplayHooks& hooks);
  void keep_changed_parts(const std::vector<PartSum>& results);
  void remember_shared(const Sums& sums, std::span<const std::size_t> tensors);
  [[nodiscard]] TensorDigests digests_of(std::vector<PartSum> sums,
                                         std::vector<PartSum> Sums::*kind,
                                         std::span<const std::size_t> tensors, Work& work) const;

  void transact(Direction direction, int threads);
  void write_leg(const Leg& leg, Work& work);
  void verify_overlaps(Work& work) const;

  Target& target_;
  std::shared_ptr<const Schema> schema_;
  std::vector<ShardInfo> shards_;
  Layout layout_;
  std::uint64_t budget_bytes_;
  std::vector<std::size_t> tensors_;
  std::map<std::size_t, std::size_t> ties_;  // From a second name to the first.
  std::map<std::size_t, Sums> shared_;       // Of tensors that share memory in any way.
  std::vector<std::size_t> tensor_of_shard_;
  TensorDigests live_digests_;
  std::vector<bool> is_changed_;
  Patch patch_;
  std::vector<Leg> legs_;
  Sums replayed_;  // Of the last leg's parts, until it is verified.
  bool undoable_ = true;
  bool has_overlaps_ = false;
};

}  // namespace sparsesync
