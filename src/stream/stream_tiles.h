#pragma once

#include "delta/tile_source.h"
#include "stream/client.h"
#include "stream/early_decoder.h"

namespace sparsesync {

// The tiles of a version, from the deltas and anchors of its stream. The first replay overlaps
// their download, and later ones go around whatever turned out to be damaged.
class StreamTiles final : public TileSource {
 public:
  struct Options {
    bool is_retry = false;  // It then downloads whole buckets before each replay.
    EarlyDecoder* early = nullptr;
    // A verified copy of some tensors of the version, which then need no download.
    std::shared_ptr<const LocalCopy> copy;
  };

  StreamTiles(StreamClient& client, ManifestPtr target, Options options)
      : client_(client), target_(std::move(target)), options_(std::move(options)) {}

  Chain begin_pass(const TileRequest& request, CallContext& context) override;
  void end_pass() noexcept override { download_.reset(); }
  TilePlace await_more() override { return download_ ? download_->await_more() : kAfterLastTile; }
  DecodedTiles* decoded() override { return decoded_; }

  // A version that the live weights were found to hold, if there is one on the way to the target.
  [[nodiscard]] const std::optional<Position>& found() const { return found_; }

 private:
  void note_found(const TileRequest& request, const FetchResult& fetched, const Deadline& deadline);
  StreamClient& client_;
  ManifestPtr target_;
  Options options_;
  std::optional<Position> found_;
  // Of the pass under way.
  std::unique_ptr<Download> download_;
  DecodedTiles* decoded_ = nullptr;
};

}  // namespace sparsesync
