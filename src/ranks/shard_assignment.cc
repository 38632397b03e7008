#include "ranks/shard_assignment.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "delta/twins.h"
#include "tensor/box.h"

namespace sparsesync {
namespace {

// A rank's own schema, and then its shards.
Buffer list_shards(const std::vector<ShardInfo>& shards) {
  const Schema schema = Schema::of(shards);
  const auto place = [&](std::size_t shard) {
    return schema.find(checkpoint_name(shards[shard].name)).value();
  };
  Buffer out;
  put_schema(out, schema);
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    put_varint(out, place(shard));
    put_box(out, shards[shard].box);
    put_varint(out, place(shards[shard].tied_to.value_or(shard)));
  }
  return out;
}

class BlockHolders {
 public:
  void add_rank(Bytes listing) {
    WireReader reader(listing, kRankMessage);
    const Schema schema = take_schema(reader);
    const auto take_tensor = [&]() -> const TensorSpec& {
      const std::uint64_t tensor = reader.varint();
      if (tensor >= schema.size()) reader.reject("it names an unknown tensor");
      return schema[tensor];
    };
    std::size_t shard = 0;
    for (; !reader.at_end(); ++shard) {
      const TensorSpec& spec = take_tensor();
      const ShardInfo whole{spec.name, spec.dtype, spec.shape,
                            whole_box(cell_shape(spec.dtype, spec.shape))};
      Entry& entry = entries_.try_emplace(spec.name, Entry{whole}).first->second;
      require_same_tensor(entry.whole, whole);
      Box box = take_box(reader, whole.box);
      const std::string& memory = take_tensor().name;
      if (volume(box.extent) == 0 && volume(spec.shape) != 0) continue;
      if (entry.blocks.empty()) entry.memory = memory;
      if (entry.memory != memory) entry.memory = spec.name;
      entry.blocks[{std::move(box.offset), std::move(box.extent)}].push_back(
          {loads_.size(), shard});
    }
    shard_counts_.push_back(shard);
    loads_.push_back(0);
  }

  ShardAssignment assign(std::size_t rank) {
    ShardAssignment assignment{.is_replica = std::vector<bool>(shard_counts_[rank], true)};
    std::map<std::string_view, std::size_t> places;
    for (const auto& [name, entry] : entries_) {
      require_tiled(entry);
      places.emplace(name, places.size());
      assignment.tensors.push_back(entry.whole);
    }
    for (const auto& [name, entry] : entries_) {
      const bool is_tied = entry.memory != name && entries_.at(entry.memory).memory == entry.memory;
      if (is_tied) assignment.tensors[places[name]].tied_to = places[entry.memory];
    }
    // Blocks that leave no choice go first, and the replicated ones then even out the loads.
    for (const bool is_replicated : {false, true}) {
      for (const auto& [name, entry] : entries_) {
        for (const auto& [box, holders] : entry.blocks) {
          if ((holders.size() > 1) != is_replicated) continue;
          const Holder owner = least_loaded(holders);
          loads_[owner.rank] += volume(box.second) * cell_bytes(entry.whole.dtype);
          if (owner.rank == rank) assignment.is_replica[owner.shard] = false;
        }
      }
    }
    return assignment;
  }

 private:
  struct Holder {
    std::size_t rank = 0;
    std::size_t shard = 0;
  };
  struct Entry {
    ShardInfo whole;
    std::string memory;  // The tensor whose memory every shard shares, which is mostly itself.
    std::map<std::pair<Shape, Shape>, std::vector<Holder>> blocks;
  };

  static void require_tiled(const Entry& entry) {
    std::vector<Box> boxes;
    std::vector<const Box*> pointers;
    boxes.reserve(entry.blocks.size());
    for (const auto& block : entry.blocks) {
      pointers.push_back(&boxes.emplace_back(Box{block.first.first, block.first.second}));
    }
    require_tiling(entry.whole.name, entry.whole.box.extent, pointers);
  }

  [[nodiscard]] Holder least_loaded(const std::vector<Holder>& holders) const {
    return *std::min_element(holders.begin(), holders.end(), [&](const Holder& a, const Holder& b) {
      return loads_[a.rank] < loads_[b.rank];
    });
  }

  std::map<std::string, Entry> entries_;
  std::vector<std::size_t> shard_counts_;
  std::vector<std::uint64_t> loads_;
};

}  // namespace

std::vector<Twin> ShardAssignment::twins(const Schema& schema, const TensorDigests& digests) const {
  const ShardMatch match = match_shards(tensors, {&schema, Casting::kFromAnyFloat});
  return find_tied_twins(find_ties(tensors, match.parts), nullptr, &digests);
}

std::shared_ptr<const ShardAssignment> assign_shards(const Source& weights,
                                                     std::shared_ptr<const ShardAssignment> earlier,
                                                     GroupCall& call) {
  if (weights.is_one_pass()) {
    fail<UnsupportedError>(
        "with a group or a tracker, the weights cannot come from an iterator. Pass a module, a "
        "mapping or a list.");
  }
  Buffer mine = list_shards(weights.shards());
  const Hash128 listing = hash128(mine);
  Buffer known;
  if (earlier && earlier->listing == listing) put_fixed(known, earlier->all_listings);
  if (call.ranks.agrees(known) && !known.empty()) return earlier;
  BlockHolders holders;
  Buffer listings;
  for (const Buffer& message : call.ranks.gather(std::move(mine))) {
    holders.add_rank(message);
    put_fixed(listings, hash128(message));
  }
  auto assignment = std::make_shared<ShardAssignment>(
      holders.assign(static_cast<std::size_t>(call.ranks.rank())));
  assignment->listing = listing;
  assignment->all_listings = hash128(listings);
  return assignment;
}

}  // namespace sparsesync
