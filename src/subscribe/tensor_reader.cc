#include "subscribe/tensor_reader.h"

#include <algorithm>
#include <cstring>

#include "base/thread_scratch.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

// Of the model, for one download.
constexpr std::uint64_t kBatchesInModel = 64;

// Fills `out` tile by tile with read(chunk, scratch), and returns the tensor's digest.
template <typename Read>
std::uint64_t copy_tiles(const Schema& schema, std::size_t tensor, std::uint8_t* out,
                         CallContext& context, Read read) {
  const Part whole{tensor, whole_box(schema.cells(tensor))};
  const std::size_t width = cell_bytes(schema[tensor].dtype);
  Sum total;
  map_chunks(
      schema, {&whole, 1}, context, {"reading a tensor"},
      [&](const Chunk& chunk) {
        thread_local auto& scratch = make_thread_scratch<Buffer>();
        const Bytes cells = read(chunk, scratch);
        StridedBox(chunk.box, whole.box, width).spread(cells.data(), out);
        return BoxSums(schema[tensor], chunk.box).of_cells(cells);
      },
      [&](const Chunk&, const Sum& sum) { total += sum; });
  return tensor_digest(total);
}

class CopyReader final : public TensorReader {
 public:
  explicit CopyReader(std::shared_ptr<const LocalCopy> copy) : copy_(std::move(copy)) {}

  [[nodiscard]] const Schema& schema() const override { return *copy_->schema; }
  [[nodiscard]] bool is_remote() const override { return false; }
  void read(std::size_t tensor, std::uint8_t* out) override {
    const TileGrid grid(schema().cells(tensor));
    Buffer scratch;
    for (std::uint64_t tile = 0; tile < grid.count(); ++tile) {
      out = std::ranges::copy(copy_->map.read(tensor, grid.tile(tile), scratch), out).out;
    }
  }

 private:
  std::shared_ptr<const LocalCopy> copy_;
};

class RemoteReader final : public TensorReader {
 public:
  RemoteReader(std::shared_ptr<StreamClient> client, const Position& version,
               const SubscriberOptions& options, CallOptions each_read)
      : client_(std::move(client)),
        version_(version.manifest),
        schema_(version.schema),
        threads_(options.threads),
        runtime_(options.runtime),
        each_read_(std::move(each_read)) {}

  [[nodiscard]] const Schema& schema() const override { return *schema_; }
  [[nodiscard]] bool is_remote() const override { return true; }
  void read(std::size_t tensor, std::uint8_t* out) override {
    CallContext context(threads_, Deadline(each_read_, runtime_));
    with_retries(context.deadline, [&](bool is_retry) {
      if (is_retry || tensor < first_ || tensor >= end_) fetch_from(tensor, is_retry, context);
      const auto replay = [&](const Chunk& chunk, Buffer& scratch) {
        return chain_.replay(chunk, {}, scratch);
      };
      if (copy_tiles(*schema_, tensor, out, context, replay) != chain_.digests[tensor]) {
        fail_wrong_result(*schema_, {tensor});
      }
    });
  }

 private:
  // It reads ahead twice as far each time, for as long as the loader goes through them in order.
  void fetch_from(std::size_t first, bool is_retry, CallContext& context) {
    const std::size_t most = first == end_ ? 2 * (end_ - first_) : 1;
    std::vector<std::size_t> tensors = {first};
    std::uint64_t bytes = bytes_of_tensor(first);
    for (std::size_t next = first + 1; next < schema_->size() && tensors.size() < most; ++next) {
      bytes += bytes_of_tensor(next);
      if (bytes > std::max(schema_->dense_bytes() / kBatchesInModel, limits::kMiB)) break;
      tensors.push_back(next);
    }
    first_ = end_ = first;
    chain_ = {};
    client_->fetcher().keep_only({});
    chain_ =
        client_->fetch({.target = version_, .tensors = tensors, .whole_buckets = is_retry}, context)
            .chain;
    end_ += tensors.size();
  }

  [[nodiscard]] std::uint64_t bytes_of_tensor(std::size_t tensor) const {
    return tensor_bytes((*schema_)[tensor].dtype, (*schema_)[tensor].shape);
  }

  std::shared_ptr<StreamClient> client_;
  ManifestPtr version_;
  std::shared_ptr<const Schema> schema_;
  int threads_;
  std::shared_ptr<Runtime> runtime_;
  CallOptions each_read_;
  Chain chain_;  // For the tensors from first_ to before end_.
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

}  // namespace

std::shared_ptr<TensorReader> read_from_copy(std::shared_ptr<const LocalCopy> copy) {
  return std::make_shared<CopyReader>(std::move(copy));
}

std::shared_ptr<TensorReader> read_from_stream(std::shared_ptr<StreamClient> client,
                                               const Position& version,
                                               const SubscriberOptions& options,
                                               CallOptions each_read) {
  return std::make_shared<RemoteReader>(std::move(client), version, options, std::move(each_read));
}

}  // namespace sparsesync
