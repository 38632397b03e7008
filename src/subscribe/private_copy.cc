#include "subscribe/private_copy.h"

#include <algorithm>

#include "delta/update_builder.h"
#include "stream/stream_tiles.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kCopyPatchBytes = 16 * limits::kMiB;

}  // namespace

std::vector<Part> blocks_to_copy(const TensorMap& live, const CutSums& sums,
                                 const std::vector<std::size_t>& whole) {
  const Schema& schema = live.schema();
  std::vector<Part> blocks;
  blocks.reserve(whole.size());
  for (const std::size_t tensor : whole)
    blocks.push_back({tensor, whole_box(schema.cells(tensor))});
  for (const std::size_t tensor : live.split_tensors()) {
    if (live.first_name(tensor) != tensor || std::ranges::binary_search(whole, tensor) ||
        sums.partial_digest(live, tensor))
      continue;
    for (const Part& piece : cut_parts(live.parts({&tensor, 1}), sums.cuts.get())) {
      if (volume(piece.box.extent) != 0)
        blocks.push_back({tensor, sums.hull(schema, tensor, piece.box)});
    }
  }
  std::ranges::sort(blocks, is_earlier_block);
  blocks.erase(std::unique(blocks.begin(), blocks.end(), std::not_fn(is_earlier_block)),
               blocks.end());
  return blocks;
}

std::shared_ptr<const LocalCopy> PrivateCopy::pull(const std::vector<Part>& blocks,
                                                   StreamClient& client, const ManifestPtr& version,
                                                   bool is_retry, CallContext& context) {
  if (blocks.empty()) {
    clear();
    return nullptr;
  }
  hold(blocks, client.reader().schema(*version, context.deadline));
  const LiveOptions options{
      .patch_bytes = kCopyPatchBytes, .coverage = Coverage::kPart, .has_partial_digests = true};
  StreamTiles tiles(client, version, {is_retry});
  UpdateBuilder builder(std::make_shared<LiveWeights>(cells_->arrays(), schema_, options), tiles,
                        build_options_for(*version, position_, is_retry));
  run_passes(builder, context);
  Position reached = builder.position_after(version);
  PendingWrite write = builder.finish();
  position_.reset();
  write.write(Direction::kForward, context.threads());
  position_ = std::move(reached);
  return std::make_shared<const LocalCopy>(std::shared_ptr<const Source>(cells_, &cells_->arrays()),
                                           schema_, Coverage::kPart);
}

// New blocks are zeros, which the update then finds to be no version.
void PrivateCopy::hold(const std::vector<Part>& blocks,
                       const std::shared_ptr<const Schema>& schema) {
  const bool is_same_model = schema_ && (schema_ == schema || *schema_ == *schema);
  if (is_same_model && std::ranges::equal(blocks, blocks_, [](const Part& a, const Part& b) {
        return a.tensor == b.tensor && a.box == b.box;
      })) {
    return;
  }
  clear();
  auto cells =
      std::make_shared<Snapshot>(SnapshotOptions{.folder = folder_, .coverage = Coverage::kPart});
  for (const Part& block : blocks) cells->admit((*schema)[block.tensor], block.box, nullptr);
  cells_ = std::move(cells);
  schema_ = schema;
  blocks_ = blocks;
}

void PrivateCopy::clear() {
  position_.reset();
  cells_.reset();
  schema_.reset();
  blocks_.clear();
}

}  // namespace sparsesync
