#pragma once

#include <vector>

#include "checkpoint/listing.h"
#include "checkpoint/safetensors.h"
#include "model/fitted_source.h"

namespace sparsesync {

// Safetensors files, read and patched a tile at a time.
class Checkpoint final : public Target {
 public:
  struct Member {
    File file;
    FileLayout layout;
    File::Stamp stamp;
  };

  explicit Checkpoint(const fs::path& path, File::Mode mode = File::Mode::kRead);

  [[nodiscard]] const Listing& listing() const { return listing_; }
  [[nodiscard]] const std::vector<Member>& members() const { return members_; }

  [[nodiscard]] const std::vector<ShardInfo>& shards() const override { return shards_; }
  Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const override;
  // Takes in another file of the folder if the other side has its tensors, as the streams and
  // deltas of the first release may.
  void choose_names(const std::function<bool(std::string_view)>& is_known) override;
  // Ends a pass. Throws CorruptError if something wrote to a file that is open for reading only.
  bool advance() override;

  std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) override;
  // Patches of one tensor are whole tiles, so no two threads rewrite the same bytes.
  [[nodiscard]] bool allows_concurrent_writes() const override { return true; }
  void finish() override;

 private:
  struct Place {
    std::size_t member = 0;
    std::uint64_t offset = 0;
  };

  void add_member(const std::string& name);
  void require_each_tensor_once() const;

  Listing listing_;
  File::Mode mode_;
  std::vector<Member> members_;
  std::vector<ShardInfo> shards_;
  std::vector<Place> places_;
};

// When its weights were last written.
std::int64_t saved_at_ns(const Checkpoint& checkpoint);

// The config.json of its folder. Empty if there is none.
Buffer read_config(const Checkpoint& checkpoint);

// For fitting weights to a schema that this checkpoint set.
FitOptions fitting_to(Checkpoint& base, const Schema& schema, Additions additions);

}  // namespace sparsesync
