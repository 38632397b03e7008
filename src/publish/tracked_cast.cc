#include "publish/tracked_cast.h"

#include "backend/backend.h"
#include "base/fail.h"
#include "model/names.h"

namespace sparsesync {
namespace {

class TrackedCast {
 public:
  TrackedCast(const Source& master, Target& working, ChangeLog& log)
      : working_(working),
        schema_(Schema::of(working.shards())),
        parts_(match_shards(working.shards(), {&schema_}).parts),
        job_{master, working, schema_, log} {
    if (!log.scope()) return;
    for (const Part& part :
         log.scope()->parts_of(with_names_of(log.scope()->schema, working.shards()))) {
      job_.noted_as.emplace(job_.memory_of(part.shard), part.tensor);
    }
  }

  void add_batch(CallContext& context) {
    const Source& master = job_.master;
    std::vector<Part> parts;
    for (std::size_t origin = 0; origin < master.shards().size(); ++origin) {
      for (const Part& part : destinations_of(master.shards()[origin])) {
        if (!written_.insert(job_.memory_of(part.shard)).second) continue;
        add_pieces({part.tensor, part.box, part.shard, false, origin}, parts);
      }
    }
    cast_parts(job_, parts, context);
  }

 private:
  // The working weights number their tensors in another way than the log does.
  void add_pieces(const Part& part, std::vector<Part>& parts) const {
    const auto noted = job_.noted_as.find(job_.memory_of(part.shard));
    if (noted == job_.noted_as.end()) return parts.push_back(part);
    for (Part& piece : cut_parts({{noted->second, part.box}}, job_.log.scope()->cuts.get())) {
      parts.push_back({part.tensor, std::move(piece.box), part.shard, false, part.partner});
    }
  }
  [[nodiscard]] std::span<const Part> destinations_of(const ShardInfo& origin) const {
    const std::size_t tensor = schema_.find(checkpoint_name(origin.name)).value_or(SIZE_MAX);
    const auto [first, last] =
        std::equal_range(parts_.begin(), parts_.end(), Part{tensor, origin.box}, is_earlier_block);
    const std::span<const Part> found(first, last);
    for (const Part& part : found) {
      const ShardInfo& shard = working_.shards()[part.shard];
      if (shard.shape != origin.shape ||
          !can_cast(origin.dtype, shard.dtype, Casting::kFromAnyFloat)) {
        fail<MismatchError>("tensor {} is {} in the master weights, which cannot be cast to {}.",
                            quote(shard.name), describe(origin.dtype, origin.shape),
                            describe(shard.dtype, shard.shape));
      }
      if (!shard.writable && volume(shard.box.extent) != 0) {
        fail<UnsupportedError>("tensor {} is read-only, or repeats its memory.", quote(shard.name));
      }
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
  std::vector<Part> parts_;  // Of the working weights.
  CastJob job_;
  std::set<std::size_t> written_;
};

}  // namespace

void cast_and_note(Source& master, Target& working, ChangeLog& log, CallContext& context) {
  working.begin(false);
  try {
    TrackedCast cast(master, working, log);
    do {
      cast.add_batch(context);
    } while (master.advance());
    working.finish();
  } catch (...) {
    working.abort();
    throw;
  }
}

}  // namespace sparsesync
