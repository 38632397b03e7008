#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sparsesync/bytes.h"
#include "sparsesync/tensor.h"

namespace sparsesync {

struct ShardInfo {
  std::string name;
  DType dtype = DType::kBF16;
  Shape shape;  // Of the whole tensor, in elements.
  Box box;      // The cells that this shard holds.
  bool writable = false;
  // An earlier shard that is the very same memory. Only for tensors of one shard.
  std::optional<std::size_t> tied_to;
  // Whether it may share memory with another shard in any other way.
  bool overlaps = false;

  friend bool operator==(const ShardInfo&, const ShardInfo&) = default;
};

// Weights that can be read.
class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual const std::vector<ShardInfo>& shards() const = 0;

  // The cells of `box`, in row-major order, either in place or in `scratch`. The box lies within
  // the shard and within one tile. Several threads may call at once.
  virtual Bytes read(std::size_t shard, const Box& box, Buffer& scratch) const = 0;

  // Weights that can be read only once come in batches: this replaces shards() with the next
  // batch, or returns false after the last.
  virtual bool advance() { return false; }
  [[nodiscard]] virtual bool is_one_pass() const { return false; }

  // Tells which names the other side has, before shards() is used. Weights that can go by several
  // sets of names choose one here.
  virtual void choose_names(const std::function<bool(std::string_view)>& /*is_known*/) {}
};

// The changed cells of one box of one shard.
struct BlockPatch {
  std::size_t shard = 0;
  Box box;
  std::vector<std::uint32_t> positions;  // Row-major within the box. Empty means every cell.
  Buffer old_bits;
  Buffer new_bits;
};

enum class Direction : std::uint8_t { kForward, kBackward };

// Weights that can be patched. Writes come between begin() and either finish() or abort().
class Target : public Source {
 public:
  // Called before each update is prepared. A target whose memory can move looks it up here.
  virtual void refresh() {}
  // Called when there turned out to be no update. The memory is not used again before refresh() or
  // begin(), which is also so after finish() and abort().
  virtual void note_no_update() {}
  // Is shown a version's metadata before the version is prepared, and may throw MismatchError.
  virtual void vet(std::string_view /*metadata*/) {}

  // `undoable` is false when the update is too large to keep its old bits.
  virtual void begin(bool /*undoable*/) {}

  // Turns old bits into new ones, or the reverse. A cell that holds neither is left alone, and the
  // result is zero only if there was no such cell.
  virtual std::uint64_t write(std::span<const BlockPatch> patches, Direction direction) = 0;
  // Whether several threads may write disjoint cells at once.
  [[nodiscard]] virtual bool allows_concurrent_writes() const { return false; }

  virtual void finish() {}
  virtual void abort() noexcept {}
};

// Weights in host memory, which must outlive the result.
std::shared_ptr<Target> open_arrays(std::vector<Shard> shards);

struct DeviceShard {
  Shard shard;
  // The number of the CUDA device whose memory the view has. Absent for host memory.
  std::optional<int> device;
  // A cudaStream_t or CUstream of the device's primary context, or null for the default stream.
  // Each call reads the weights after the work that is queued there.
  void* stream = nullptr;
};

// Weights of which any may be on GPUs. The memory and the streams must outlive the result. Throws
// UnsupportedError, with the reason, if the CUDA back end cannot run on one of the devices.
std::shared_ptr<Target> open_device_arrays(std::vector<DeviceShard> shards);

// A safetensors file, or a folder of them with or without an index. Nothing is mapped or loaded.
std::shared_ptr<Source> open_checkpoint(const std::filesystem::path& path);

}  // namespace sparsesync
