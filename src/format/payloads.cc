#include "format/payloads.h"

#include <tuple>

namespace sparsesync {
namespace {

bool precedes(const Payload& a, const Payload& b) {
  return std::tie(a.tensor, a.tile) < std::tie(b.tensor, b.tile);
}

// Additions mostly come in order, and then cost nothing for what was there.
template <typename Item, typename Less>
void sort_additions(std::vector<Item>& items, std::size_t& sorted, Less less) {
  const auto added = items.begin() + static_cast<std::ptrdiff_t>(sorted);
  sorted = items.size();
  if (added == items.end()) return;
  std::stable_sort(added, items.end(), less);
  std::inplace_merge(std::upper_bound(items.begin(), added, *added, less), added, items.end(),
                     less);
}

}  // namespace

Payloads::Payloads(std::shared_ptr<const Schema> schema, std::shared_ptr<const Table> table)
    : schema_(std::move(schema)), table_(std::move(table)) {}

void Payloads::add_bucket(const SharedBytes& bucket, const BucketRef& ref, std::string_view what) {
  for (const Run& run : parse_bucket(bucket.bytes, ref, *schema_, what).runs) {
    add_run(run, {bucket.bytes.subspan(run.offset, run.bytes), bucket.owner}, what);
  }
}

void Payloads::add_run(const Run& run, const SharedBytes& bytes, std::string_view what) {
  if (owners_.empty() || owners_.back() != bytes.owner) owners_.push_back(bytes.owner);
  changed_.emplace_back(run.tensor, run.changed);
  const Box* shard = run.box ? &shards_.emplace_back(*run.box) : nullptr;
  const TileGrid grid(schema_->cells(run.tensor));
  WireReader reader(bytes.bytes, what);
  for (std::uint64_t tile = 0; !reader.at_end(); ++tile) {
    tile += reader.varint(grid.count());
    if (tile >= grid.count() || (shard != nullptr && !intersect(grid.tile(tile), *shard))) {
      reader.reject("a chunk lies outside its tensor or shard");
    }
    payloads_.push_back({run.tensor, tile, shard, reader.sized()});
  }
}

void Payloads::sort() {
  sort_additions(payloads_, sorted_payloads_, precedes);
  sort_additions(changed_, sorted_changed_, std::less());
}

std::uint64_t Payloads::tiles_reached(std::size_t tensor) const {
  if (payloads_.empty()) return 0;
  const Payload& last = payloads_.back();
  return last.tensor == tensor && last.shard == nullptr ? last.tile + 1 : 0;
}

std::span<const Payload> Payloads::at(std::size_t tensor, std::uint64_t tile) const {
  const auto [first, last] = std::equal_range(payloads_.begin(), payloads_.end(),
                                              Payload{table_->original_of(tensor), tile}, precedes);
  return {first, last};
}

std::uint64_t Payloads::changed(std::size_t tensor) const {
  const std::pair<std::size_t, std::uint64_t> first(table_->original_of(tensor), 0);
  std::uint64_t total = 0;
  for (auto run = std::lower_bound(changed_.begin(), changed_.end(), first);
       run != changed_.end() && run->first == first.first; ++run) {
    total += run->second;
  }
  return total;
}

}  // namespace sparsesync
