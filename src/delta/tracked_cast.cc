#include "delta/tracked_cast.h"

#include "base/fail.h"
#include "codec/changes.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

class TrackedCast {
 public:
  TrackedCast(Target& working, ChangeLog& log)
      : working_(working), log_(log), schema_(Schema::of(working.shards())), writer_(working) {
    const std::vector<ShardInfo>& shards = working.shards();
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      shards_.emplace(block_of(shards[shard]), shard);
    }
    if (!log.scope()) return;
    for (const Part& part : log.scope()->parts_of(shards)) {
      noted_as_.emplace(memory_of(part.shard), part.tensor);
    }
  }

  void add_batch(const Source& master, Work& work) {
    std::vector<Part> parts;
    std::vector<std::size_t> origins;
    for (std::size_t origin = 0; origin < master.shards().size(); ++origin) {
      for (const std::size_t shard : destinations_of(master.shards()[origin])) {
        if (!written_.insert(memory_of(shard)).second) continue;
        const ShardInfo& info = working_.shards()[shard];
        parts.push_back({schema_.find(checkpoint_name(info.name)).value(), info.box, shard});
        origins.push_back(origin);
      }
    }
    map_chunks(
        schema_, parts, work, "casting the weights",
        [&](const Chunk& chunk) {
          return compare(master, origins[chunk.part], parts[chunk.part].shard, chunk);
        },
        [&](const Chunk&, Result& result) {
          for (auto& [chunk, entry] : result.entries) log_.keep(chunk, std::move(entry));
          writer_.add(std::move(result.patches));
        });
  }

  void finish() {
    if (writer_.finish() == 0) return;
    fail<MismatchError>("something else wrote to the working weights during the cast. Cast again.");
  }

 private:
  using Block = std::tuple<std::string, Shape, Shape>;
  struct Result {
    std::vector<BlockPatch> patches;
    std::vector<std::pair<Chunk, std::optional<BlockPatch>>> entries;
  };

  static Block block_of(const ShardInfo& shard) {
    return {checkpoint_name(shard.name), shard.box.offset, shard.box.extent};
  }
  [[nodiscard]] std::size_t memory_of(std::size_t shard) const {
    return working_.shards()[shard].tied_to.value_or(shard);
  }

  [[nodiscard]] std::vector<std::size_t> destinations_of(const ShardInfo& origin) const {
    std::vector<std::size_t> found;
    for (auto [at, end] = shards_.equal_range(block_of(origin)); at != end; ++at) {
      const ShardInfo& shard = working_.shards()[at->second];
      if (shard.shape != origin.shape ||
          !can_cast(origin.dtype, shard.dtype, Casting::kFromAnyFloat)) {
        fail<MismatchError>("tensor {} is {} in the master weights, which cannot be cast to {}.",
                            quote(shard.name), describe(origin.dtype, origin.shape),
                            describe(shard.dtype, shard.shape));
      }
      if (!shard.writable && volume(shard.box.extent) != 0) {
        fail<UnsupportedError>("tensor {} is read-only, or repeats its memory.", quote(shard.name));
      }
      found.push_back(at->second);
    }
    if (found.empty()) {
      fail<MismatchError>(
          "the working weights have no block {} of tensor {}. Name and split both alike.",
          describe(origin.box), quote(origin.name));
    }
    return found;
  }

  [[nodiscard]] Result compare(const Source& master, std::size_t origin, std::size_t shard,
                               const Chunk& chunk) const {
    thread_local std::array<Buffer, 4> scratch;
    thread_local ChangeScan scan;
    const DType dtype = schema_[chunk.tensor].dtype;
    const Bytes before = working_.read(shard, chunk.box, scratch[0]);
    const Bytes after = read_as(master, origin, chunk.box, dtype, scratch[1]);
    scan.run(cell_format(dtype), before, after);
    Result result;
    if (scan.changes().count == 0) return result;
    BlockPatch& patch = result.patches.emplace_back(make_patch(scan, after));
    patch.shard = shard;
    patch.box = chunk.box;
    for (auto [at, end] = noted_as_.equal_range(memory_of(shard)); at != end; ++at) {
      const Chunk noted{.tensor = at->second, .tile = chunk.tile, .box = chunk.box};
      const DType sent = log_.scope()->schema[noted.tensor].dtype;
      result.entries.emplace_back(noted,
                                  log_.compare(noted, cast_to(sent, dtype, before, scratch[2]),
                                               cast_to(sent, dtype, after, scratch[3])));
    }
    return result;
  }

  Target& working_;
  ChangeLog& log_;
  Schema schema_;
  PatchWriter writer_;
  std::multimap<Block, std::size_t> shards_;
  std::multimap<std::size_t, std::size_t> noted_as_;  // From memory to the log's tensors.
  std::set<std::size_t> written_;
};

}  // namespace

void cast_and_note(Source& master, Target& working, ChangeLog& log, Work& work) {
  working.begin(false);
  try {
    TrackedCast cast(working, log);
    do {
      cast.add_batch(master, work);
    } while (master.advance());
    cast.finish();
    working.finish();
  } catch (...) {
    working.abort();
    throw;
  }
}

}  // namespace sparsesync
