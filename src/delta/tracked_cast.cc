#include "delta/tracked_cast.h"

#include "backend/backend.h"
#include "base/fail.h"

namespace sparsesync {
namespace {

class TrackedCast {
 public:
  TrackedCast(const Source& master, Target& working, ChangeLog& log)
      : working_(working),
        schema_(Schema::of(working.shards())),
        job_{master, working, schema_, log} {
    const std::vector<ShardInfo>& shards = working.shards();
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      shards_.emplace(block_of(shards[shard]), shard);
    }
    if (!log.scope()) return;
    for (const Part& part : log.scope()->parts_of(shards)) {
      job_.noted_as.emplace(job_.memory_of(part.shard), part.tensor);
    }
  }

  void add_batch(Work& work) {
    const Source& master = job_.master;
    std::vector<Part> parts;
    for (std::size_t origin = 0; origin < master.shards().size(); ++origin) {
      for (const std::size_t shard : destinations_of(master.shards()[origin])) {
        if (!written_.insert(job_.memory_of(shard)).second) continue;
        const ShardInfo& info = working_.shards()[shard];
        parts.push_back(
            {schema_.find(checkpoint_name(info.name)).value(), info.box, shard, false, origin});
      }
    }
    backend().cast(job_, parts, work);
  }

 private:
  using Block = std::tuple<std::string, Shape, Shape>;

  static Block block_of(const ShardInfo& shard) {
    return {checkpoint_name(shard.name), shard.box.offset, shard.box.extent};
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

  Target& working_;
  Schema schema_;
  CastJob job_;
  std::multimap<Block, std::size_t> shards_;
  std::set<std::size_t> written_;
};

}  // namespace

void cast_and_note(Source& master, Target& working, ChangeLog& log, Work& work) {
  working.begin(false);
  try {
    TrackedCast cast(master, working, log);
    do {
      cast.add_batch(work);
    } while (master.advance());
    working.finish();
  } catch (...) {
    working.abort();
    throw;
  }
}

}  // namespace sparsesync
