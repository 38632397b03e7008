#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "base/waiting.h"
#include "delta/edition.h"

namespace sparsesync {

// The changed cells of some live weights and their first old bits: all that it takes to see the
// weights as they were. Calls need a turn, except that any thread may use the const ones during it.
class ChangeLog {
 public:
  // The blocks that a publisher codes.
  struct Scope {
    Schema schema;
    Casting casting = Casting::kNone;
    std::set<std::tuple<std::size_t, Shape, Shape>> blocks;

    // The shards that are among the blocks, each once.
    [[nodiscard]] std::vector<Part> parts_of(const std::vector<ShardInfo>& shards) const;
  };
  // For each tensor and tile, patches with no new bits. They are taken back from last to first.
  using Pages = std::map<std::pair<std::size_t, std::uint64_t>, std::vector<BlockPatch>>;

  // Starts afresh. With null, there is nothing to note.
  void follow(const Edition* edition, Casting casting);
  [[nodiscard]] const std::shared_ptr<const Scope>& scope() const { return scope_; }

  // What the log is to hold for a chunk that goes from `before` to `after`. Then keep() that.
  [[nodiscard]] std::optional<BlockPatch> compare(const Chunk& chunk, Bytes before,
                                                  Bytes after) const;
  void keep(const Chunk& chunk, std::optional<BlockPatch> entry);
  // The chunk as it was, in `scratch` or in place.
  Bytes undo(const Chunk& chunk, Bytes live, Buffer& scratch) const;

  // Counts the weights as they are now as the old ones, until the result is given back.
  Pages take() { return std::exchange(pages_, {}); }
  void give_back(Pages older);

  [[nodiscard]] std::uint64_t bytes() const;

  Turnstile turnstile;
  std::atomic<bool> has_publisher = false;
  std::vector<std::string> missed;

 private:
  std::shared_ptr<const Scope> scope_;
  Pages pages_;
};

// The shards of an edition with a log's changes taken back. Both must outlive it.
class Undone final : public Source {
 public:
  Undone(const Edition& live, const ChangeLog& log);

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return live_.shards(); }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;

 private:
  const Source& live_;
  const ChangeLog& log_;
  std::vector<std::size_t> tensors_;
};

}  // namespace sparsesync
