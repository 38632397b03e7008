#include "checkpoint/draft_checkpoint.h"

#include "base/bounds.h"

namespace sparsesync {
namespace {

// Keeps each header far below the limit, whatever the names.
constexpr std::size_t kTensorsPerFile = 50'000;

}  // namespace

std::vector<std::string> FileSplit::names() const {
  std::vector<std::string> all;
  all.reserve(files.size() + 1);
  for (const auto& file : files) all.push_back(file.first);
  if (index) all.push_back(index->first);
  return all;
}

FileSplit split_like(const Checkpoint& checkpoint) {
  const Listing& listing = checkpoint.listing();
  FileSplit split;
  for (std::size_t i = 0; i < listing.files.size(); ++i) {
    split.files.emplace_back(listing.files[i], checkpoint.members()[i].layout);
  }
  if (listing.index) {
    const File file(listing.folder / *listing.index, File::Mode::kRead);
    split.index.emplace(*listing.index, file.read_all(limits::kHeaderBytes));
  }
  return split;
}

FileSplit split_by_size(const Schema& schema, std::uint64_t file_bytes, const FileStyle& style) {
  std::vector<std::vector<TensorSpec>> groups(1);
  std::uint64_t used = 0;
  for (const TensorSpec& tensor : schema.tensors()) {
    const std::uint64_t bytes = tensor_bytes(tensor.dtype, tensor.shape);
    const bool is_full = used + bytes > file_bytes ||
                         (file_bytes != UINT64_MAX && groups.back().size() == kTensorsPerFile);
    if (is_full && !groups.back().empty()) {
      groups.emplace_back();
      used = 0;
    }
    groups.back().push_back(tensor);
    used += bytes;
  }
  if (groups.size() == 1) return {{{style.file_name, make_layout(groups[0], style.metadata)}}};
  FileSplit split;
  WeightMap weight_map;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::string name = shard_file_name(style.file_name, i + 1, groups.size());
    for (const TensorSpec& tensor : groups[i]) weight_map.emplace(tensor.name, name);
    split.files.emplace_back(name, make_layout(std::move(groups[i]), style.metadata));
  }
  split.index.emplace(index_file_name(style.file_name),
                      make_index(weight_map, schema.dense_bytes()));
  return split;
}

DraftCheckpoint::DraftCheckpoint(FileSplit split, ChainSource& source, const Schema& schema,
                                 const fs::path& drafts, CallContext& context)
    : split_(std::move(split)), schema_(schema), slots_(schema.size()) {
  sweep_drafts(drafts);
  for (const auto& [name, layout] : split_.files) {
    const File& file = drafts_.emplace_back(drafts).file();
    file.write_at(0, layout.header);
    for (const StoredTensor& tensor : layout.tensors) {
      slots_[schema.find(checkpoint_name(tensor.spec.name)).value()] = {&file, &tensor};
    }
  }
  if (split_.index) drafts_.emplace_back(drafts).file().write_at(0, split_.index->second);
  source.require_digests(add_up(schema, sum_weights(source, {&schema}, this, context)));
  // Flushing first keeps the renames close together.
  for (const DraftFile& draft : drafts_) draft.file().sync();
}

void DraftCheckpoint::install(const fs::path& folder) {
  const std::vector<std::string> names = split_.names();
  for (std::size_t i = 0; i < names.size(); ++i) drafts_[i].replace(folder / names[i]);
}

std::size_t DraftCheckpoint::admit(const TensorSpec& tensor, const Box& /*block*/,
                                   cuda::Device* /*device*/) {
  return schema_.find(tensor.name).value();
}

// The source has whole tensors, so each box is a tile, which is contiguous.
void DraftCheckpoint::overwrite(std::size_t slot, const Box& box, Bytes cells) {
  const StridedBox where(box, whole_box(schema_.cells(slot)), cell_bytes(schema_[slot].dtype));
  slots_[slot].file->write_at(
      slots_[slot].tensor->offset + static_cast<std::uint64_t>(where.start()), cells);
}

}  // namespace sparsesync
