#include "ranks/shard_assignment.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/fail.h"
#include "base/hash.h"
#include "delta/twins.h"
#include "tensor/box.h"

namespace sparsesync {
namespace {

// No rank sees every rank's shards. Each tensor has a registrar, which its name chooses. That rank
// checks the tensor's blocks, and tells each holder who else has them.
std::size_t registrar_of(const ShardInfo& shard, std::size_t ranks) {
  return hash64(bytes_of(checkpoint_name(shard.name))) % ranks;
}

ShardInfo whole_shard(const TensorSpec& spec) {
  return {spec.name, spec.dtype, spec.shape, whole_box(cell_shape(spec.dtype, spec.shape))};
}

// The schema of some shards, and then for each its tensor, its box, and the name of its memory.
Buffer list_shards(const std::vector<ShardInfo>& all, std::span<const std::size_t> chosen) {
  std::vector<ShardInfo> shards;
  for (const std::size_t shard : chosen) shards.push_back(all[shard]);
  const Schema schema = Schema::of(shards);
  Buffer out;
  put_schema(out, schema);
  for (const ShardInfo& shard : shards) {
    put_varint(out, schema.find(checkpoint_name(shard.name)).value());
    put_box(out, shard.box);
    put_sized(out, bytes_of(shard.tied_to ? checkpoint_name(all[*shard.tied_to].name) : ""));
  }
  return out;
}

// Which ranks hold a shard's block. A shard that is empty, or repeats one of its rank, has none.
struct Holders {
  std::uint64_t count = 0;
  std::uint64_t place = 0;  // Of this rank among them.
  std::uint64_t hash = 0;   // Of their numbers.
};

class Registrar {
 public:
  void add_rank(Bytes listing) {
    WireReader reader(listing, kRankMessage);
    const Schema schema = take_schema(reader);
    const std::size_t rank = answers_.size();
    for (std::vector<Holders>& answers = answers_.emplace_back(); !reader.at_end();) {
      const std::uint64_t tensor = reader.varint();
      if (tensor >= schema.size()) reader.reject("it names an unknown tensor");
      const ShardInfo whole = whole_shard(schema[tensor]);
      Entry& entry = entries_.try_emplace(whole.name, Entry{whole}).first->second;
      require_same_tensor(entry.whole, whole);
      Box box = take_box(reader, whole.box);
      const std::string_view memory = text_of(reader.sized());
      answers.emplace_back();
      if (volume(box.extent) == 0 && volume(whole.shape) != 0) continue;
      if (entry.blocks.empty()) entry.memory = memory;
      if (entry.memory != memory) entry.memory.clear();
      entry.blocks[{std::move(box.offset), std::move(box.extent)}].emplace(rank,
                                                                           answers.size() - 1);
    }
  }

  // For each rank, the holders of each shard that it listed.
  std::vector<Buffer> answer() {
    for (const auto& [name, entry] : entries_) {
      require_tiled(entry);
      for (const auto& [box, shards] : entry.blocks) {
        Buffer ranks;
        for (const auto& holder : shards) put_varint(ranks, holder.first);
        Holders holders{shards.size(), 0, hash64(ranks)};
        for (const auto& [rank, shard] : shards) {
          answers_[rank][shard] = holders;
          ++holders.place;
        }
      }
    }
    std::vector<Buffer> messages(answers_.size());
    for (std::size_t rank = 0; rank < messages.size(); ++rank) {
      for (const Holders& holders : answers_[rank]) {
        put_varint(messages[rank], holders.count);
        if (holders.count < 2) continue;
        put_varint(messages[rank], holders.place);
        put_fixed(messages[rank], holders.hash);
      }
    }
    return messages;
  }

  // Their schema, and the name of the memory that all of each one's shards share.
  void put_tensors(Buffer& out) const {
    std::vector<TensorSpec> specs;
    for (const auto& [name, entry] : entries_)
      specs.push_back({name, entry.whole.dtype, entry.whole.shape});
    put_schema(out, Schema(std::move(specs)));
    for (const auto& entry : entries_) put_sized(out, bytes_of(entry.second.memory));
  }

 private:
  struct Entry {
    ShardInfo whole;
    std::string memory;  // Empty if it is the tensor's own.
    // For each block, from each rank that has it to its first shard there.
    std::map<std::pair<Shape, Shape>, std::map<std::size_t, std::size_t>> blocks;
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

  std::map<std::string, Entry> entries_;
  std::vector<std::vector<Holders>> answers_;
};

Holders take_holders(WireReader& reader, std::size_t ranks) {
  const std::uint64_t count = reader.varint(ranks);
  if (count < 2) return {count};
  return {count, reader.varint(count - 1), reader.fixed<std::uint64_t>()};
}

// The ranks of one set of holders have the same blocks in common, so each shares them out alike:
// the largest first, and each to the holder that has got the least.
std::vector<bool> find_replicas(const std::vector<ShardInfo>& shards,
                                const std::vector<Holders>& holders) {
  std::vector<std::tuple<std::uint64_t, std::string, Shape, std::size_t>> blocks;
  std::vector<bool> is_replica(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    is_replica[i] = holders[i].count != 1;
    if (holders[i].count < 2) continue;
    blocks.emplace_back(bytes_in({&shards[i], 1}), checkpoint_name(shards[i].name),
                        shards[i].box.offset, i);
  }
  std::ranges::sort(blocks, std::greater());
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::vector<std::uint64_t>> loads;
  for (const auto& [bytes, name, offset, shard] : blocks) {
    const Holders& set = holders[shard];
    std::vector<std::uint64_t>& load =
        loads.try_emplace({set.hash, set.count}, set.count).first->second;
    const auto least = std::ranges::min_element(load);
    *least += bytes;
    is_replica[shard] = static_cast<std::uint64_t>(least - load.begin()) != set.place;
  }
  return is_replica;
}

// From what every registrar has put.
std::vector<ShardInfo> take_tensors(std::span<WireReader> readers) {
  std::map<std::string, std::pair<ShardInfo, std::string_view>, std::less<>> entries;
  for (WireReader& reader : readers) {
    const Schema schema = take_schema(reader);
    for (const TensorSpec& spec : schema.tensors())
      entries[spec.name] = {whole_shard(spec), text_of(reader.sized())};
  }
  std::vector<ShardInfo> tensors;
  tensors.reserve(entries.size());
  for (const auto& entry : entries) tensors.push_back(entry.second.first);
  for (ShardInfo& tensor : tensors) {
    const std::string_view memory = entries[tensor.name].second;
    const auto first = entries.find(memory);
    if (memory.empty() || first == entries.end() || !first->second.second.empty()) continue;
    tensor.tied_to = static_cast<std::size_t>(
        std::ranges::lower_bound(tensors, first->first, {}, &ShardInfo::name) - tensors.begin());
  }
  return tensors;
}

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
        "with a tracker, the weights cannot come from an iterator. Pass a module, a mapping or a "
        "list.");
  }
  const std::vector<ShardInfo>& shards = weights.shards();
  Buffer known;
  if (earlier && earlier->shards == shards) put_fixed(known, earlier->all_listings);
  if (call.ranks.agrees(known) && !known.empty()) return earlier;

  const auto ranks = static_cast<std::size_t>(call.ranks.size());
  std::vector<std::vector<std::size_t>> listed(ranks);
  for (std::size_t i = 0; i < shards.size(); ++i)
    listed[registrar_of(shards[i], ranks)].push_back(i);
  std::vector<Buffer> listings;
  listings.reserve(ranks);
  for (const std::vector<std::size_t>& chosen : listed)
    listings.push_back(list_shards(shards, chosen));

  Registrar registrar;
  Buffer hashes;
  for (const Buffer& listing : call.ranks.deal(std::move(listings))) {
    registrar.add_rank(listing);
    put_fixed(hashes, hash128(listing));
  }
  const std::vector<Buffer> answers = call.ranks.deal(registrar.answer());
  std::vector<Holders> holders(shards.size());
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    WireReader reader(answers[rank], kRankMessage);
    for (const std::size_t shard : listed[rank]) holders[shard] = take_holders(reader, ranks);
  }

  Buffer registered;
  put_fixed(registered, hash128(hashes));
  registrar.put_tensors(registered);
  const std::vector<Buffer> messages = call.ranks.gather(std::move(registered));
  std::vector<WireReader> readers;
  hashes.clear();
  for (const Buffer& message : messages) {
    put_fixed(hashes, readers.emplace_back(message, kRankMessage).fixed<Hash128>());
  }
  return std::make_shared<ShardAssignment>(ShardAssignment{
      take_tensors(readers), find_replicas(shards, holders), shards, hash128(hashes)});
}

}  // namespace sparsesync
