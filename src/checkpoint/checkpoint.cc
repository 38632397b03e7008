#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/thread_scratch.h"
#include "model/config.h"
#include "tensor/box.h"
#include "tensor/dtype.h"
#include "tensor/patch.h"
#include "tensor/span.h"

namespace sparsesync {

Checkpoint::Checkpoint(const fs::path& path, File::Mode mode)
    : listing_(list_checkpoint(path)), mode_(mode) {
  for (const std::string& name : listing_.files) add_member(name);
  require_each_tensor_once();
}

void Checkpoint::add_member(const std::string& name) {
  File file(listing_.folder / name, mode_);
  const File::Stamp stamp = file.stamp();
  FileLayout layout = read_layout(file);
  for (const StoredTensor& tensor : layout.tensors) {
    const TensorSpec& spec = tensor.spec;
    shards_.push_back(
        {spec.name, spec.dtype, spec.shape, whole_box(cell_shape(spec.dtype, spec.shape)), true});
    places_.push_back({members_.size(), tensor.offset});
  }
  require_tensor_count(shards_.size());
  members_.push_back({std::move(file), std::move(layout), stamp});
}

void Checkpoint::choose_names(const std::function<bool(std::string_view)>& is_known) {
  if (listing_.index) return;
  std::erase_if(listing_.others, [&](const std::string& name) {
    std::vector<StoredTensor> tensors;
    try {
      tensors = read_layout(File(listing_.folder / name, File::Mode::kRead)).tensors;
    } catch (const Error&) {
      return false;
    }
    const Schema held = Schema::of(shards_);
    const auto is_wanted = [&](const StoredTensor& one) {
      return is_known(one.spec.name) && !held.find(checkpoint_name(one.spec.name));
    };
    if (tensors.empty() || !std::ranges::all_of(tensors, is_wanted)) return false;
    add_member(name);
    listing_.files.push_back(name);
    return true;
  });
}

void Checkpoint::require_each_tensor_once() const {
  std::unordered_map<std::string_view, std::size_t> member_of;
  for (std::size_t shard = 0; shard < shards_.size(); ++shard) {
    const auto [earlier, is_new] = member_of.emplace(shards_[shard].name, places_[shard].member);
    if (is_new) continue;
    fail<CorruptError>("tensor {} is in both {} and {}. Keep one checkpoint in each folder.",
                       quote(shards_[shard].name),
                       quote_path(members_[earlier->second].file.path()),
                       quote_path(members_[places_[shard].member].file.path()));
  }
  for (const auto& [tensor, file] : listing_.weight_map) {
    if (member_of.contains(tensor)) continue;
    fail<CorruptError>("{} lacks tensor {}, which its index lists. Save the checkpoint again.",
                       quote_path(listing_.folder / file), quote(tensor));
  }
}

Bytes Checkpoint::read(std::size_t shard, const Box& box, Buffer& scratch) const {
  const File& file = members_[places_[shard].member].file;
  const Span span(shards_[shard], places_[shard].offset, box);
  const std::span<std::uint8_t> out(room_for(scratch, span.cells.bytes()), span.cells.bytes());
  if (span.cells.is_contiguous()) {
    file.read_at(span.offset, out);
  } else {
    span.cells.gather(file.read(span.offset, span.bytes).data(), out.data());
  }
  return out;
}

bool Checkpoint::advance() {
  for (const Member& member : members_) {
    if (mode_ != File::Mode::kRead || member.file.stamp() == member.stamp) continue;
    fail<CorruptError>("{} changed while it was being read. Wait for its writer to finish.",
                       quote_path(member.file.path()));
  }
  return false;
}

std::uint64_t Checkpoint::write(std::span<const BlockPatch> patches, Direction direction) {
  thread_local auto& scratch = make_thread_scratch<Buffer>();
  std::uint64_t foreign = 0;
  for (const BlockPatch& patch : patches) {
    const ShardInfo& shard = shards_[patch.shard];
    const File& file = members_[places_[patch.shard].member].file;
    const Span span(shard, places_[patch.shard].offset, patch.box);
    const std::span<std::uint8_t> bytes(room_for(scratch, span.bytes), span.bytes);
    file.read_at(span.offset, bytes);
    foreign += write_patch(patch, direction, cell_bytes(shard.dtype), span.cells, bytes.data());
    file.write_at(span.offset, bytes);
  }
  return foreign;
}

void Checkpoint::finish() {
  for (const Member& member : members_) member.file.sync();
}

std::shared_ptr<Source> open_checkpoint(const std::filesystem::path& path) {
  return std::make_shared<Checkpoint>(path);
}

std::int64_t saved_at_ns(const Checkpoint& checkpoint) {
  std::int64_t newest = 0;
  for (const Checkpoint::Member& member : checkpoint.members()) {
    newest = std::max(newest, member.stamp.written_ns);
  }
  return newest;
}

Buffer read_config(const Checkpoint& checkpoint) {
  const std::optional<File> file = File::open_if_present(checkpoint.listing().folder / kConfigName);
  return file ? file->read_all(limits::kSideFileBytes) : Buffer();
}

FitOptions fitting_to(Checkpoint& base, const Schema& schema, Additions additions) {
  return {schema, base, additions, !denies_ties(read_config(base))};
}

}  // namespace sparsesync
