#include <deque>

#include "backend/cuda/codec.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/waves.h"
#include "codec/chunk.h"

namespace sparsesync::cuda {
namespace {

// Most chunks are decoded against the live weights, straight into a patch. The result of any other
// is rebuilt in the workspace and compared with them: on the device, a payload at a time, if all of
// its payloads are sparse, and otherwise by the host.
class ReplayWave : public Wave {
 public:
  struct Setup {
    std::size_t part;
    std::size_t tensor;
    CellFormat format;
    Strided numbers;
    std::vector<Operand> shards;
    bool has_replicas = false;
  };

  ReplayWave(Device& device, const ReplayJob& job, Backend::Parts parts, CallContext& context,
             std::vector<ReplayedPart>& results)
      : Wave(device), job_(job), parts_(parts), context_(context), results_(results) {}

  Setup set_up(std::size_t index) {
    const Part& part = parts_[index];
    const DType dtype = job_.live.schema()[part.tensor].dtype;
    const Shape cells = job_.live.schema().cells(part.tensor);
    Setup setup{index, part.tensor, cell_format(dtype), Strided::numbering(cells)};
    for (const std::size_t shard : job_.live.shards(part.tensor)) {
      if (!intersect(job_.live.source().shards()[shard].box, part.box)) continue;
      setup.shards.emplace_back(queue.device(), job_.live.source(), shard, dtype);
      setup.has_replicas = setup.has_replicas || job_.live.is_replica(shard);
    }
    return setup;
  }

  void add(const Setup& setup, const TileRegion& place) {
    for (const Operand& shard : setup.shards) queue.follow(shard.residence->stream);
    if (!find_payloads(setup, place)) return rebuild_on_host(setup, place);
    can_decode_in_place(setup) ? decode_in_place(setup, place) : rebuild_on_device(setup, place);
  }

  void start() {
    inputs.flush(context_.pool);
    sums_.start();
  }

  void finish() {
    finish_in_place();
    for (const Round& round : rounds_) apply(round);
    comparison.start();
    comparison.finish({}, [&](const Slice& slice) { collect_rebuilt(slice); });
    rounds_.clear();
    pieces_.clear();
    decodes_.clear();
  }

 private:
  struct Coded {
    Bytes payload;
    Region region;
  };
  // What one shard has of a chunk or of a payload.
  struct Piece {
    std::size_t part;
    std::size_t shard;
    Region region;
    View cells;
    const bool* decodes = nullptr;
  };
  // At most one payload of each chunk.
  struct Round {
    std::vector<CodedCells> chunks;
    std::vector<bool*> decodes;
  };

  // Lists the chunk's payloads, oldest first. Returns false if the kernels cannot decode one.
  bool find_payloads(const Setup& setup, const TileRegion& place) {
    const Start start = job_.chain.starts[setup.tensor];
    if (start.origin != Origin::kLive) return false;
    coded_.clear();
    for (std::size_t delta = start.first_delta; delta < job_.chain.deltas.size(); ++delta) {
      for (const Payload& payload : job_.chain.deltas[delta]->at(setup.tensor, place.tile)) {
        const Region region = payload.shard != nullptr
                                  ? place.whole.shared_with(Region(*payload.shard)).value()
                                  : place.whole;
        if (!region.shared_with(place.chunk)) continue;
        if (payload.bytes.empty() || route_of(payload.bytes) != Route::kSparse ||
            setup.format.bytes > kWidestCodedCell ||
            !(place.chunk.contains(region) || is_sliceable(payload.bytes))) {
          return false;
        }
        coded_.push_back({payload.bytes, region});
      }
    }
    return true;
  }

  static const Operand* shard_with(const Setup& setup, const Region& region) {
    for (const Operand& shard : setup.shards) {
      if (shard.cells->block().contains(region)) return &shard;
    }
    return nullptr;
  }

  [[nodiscard]] bool can_decode_in_place(const Setup& setup) const {
    for (std::size_t i = 0; i < coded_.size(); ++i) {
      if (shard_with(setup, coded_[i].region) == nullptr) return false;
      for (std::size_t earlier = 0; earlier < i; ++earlier) {
        if (coded_[i].region.shared_with(coded_[earlier].region)) return false;
      }
    }
    return !setup.has_replicas;
  }

  template <typename Visit>
  static void for_each_piece(const Setup& setup, const TileRegion& place, Visit visit) {
    for (const Operand& shard : setup.shards) {
      if (const std::optional<Region> region = shard.cells->block().shared_with(place.chunk)) {
        visit(Piece{setup.part, shard.shard, *region, shard.cells->view(*region)});
      }
    }
  }

  static std::uint64_t decoding_bytes(const CodedCells& chunk) {
    return std::uint64_t{chunk.most_changes()} * (8 + 2 * chunk.format.bytes) +
           chunk.payload.size();
  }

  void decode_in_place(const Setup& setup, const TileRegion& place) {
    for_each_piece(setup, place, [&](const Piece& piece) {
      sums_.add({}, piece.cells, setup.numbers.view(piece.region));
      summed_parts_.push_back(setup.part);
    });
    for (const auto& [payload, region] : coded_) {
      const Operand& shard = *shard_with(setup, region);
      const View cells = shard.cells->view(region);
      in_place_.push_back({cells, setup.numbers.view(region), setup.format, payload});
      in_place_pieces_.push_back({setup.part, shard.shard, region, cells});
      later_bytes += decoding_bytes(in_place_.back());
    }
  }

  // A sliceable payload may reach past the chunk, into cells whose values do not matter.
  void rebuild_on_device(const Setup& setup, const TileRegion& place) {
    const bool stays_within = std::ranges::all_of(
        coded_, [&](const Coded& coded) { return place.chunk.contains(coded.region); });
    const Region& room = stays_within ? place.chunk : place.whole;
    const Strided result(queue.reserve(room.cells() * setup.format.bytes), room,
                         setup.format.bytes);
    for_each_piece(setup, place, [&](const Piece& piece) {
      if (!job_.live.is_replica(piece.shard))
        inputs.add_copy(piece.cells, result.view(piece.region));
    });
    bool& decodes = decodes_.emplace_back(true);
    if (rounds_.size() < coded_.size()) rounds_.resize(coded_.size());
    std::uint64_t most_bytes = 0;
    for (std::size_t i = 0; i < coded_.size(); ++i) {
      const auto& [payload, region] = coded_[i];
      rounds_[i].chunks.push_back(
          {result.view(region), setup.numbers.view(region), setup.format, payload});
      rounds_[i].decodes.push_back(&decodes);
      most_bytes = std::max(most_bytes, decoding_bytes(rounds_[i].chunks.back()));
    }
    later_bytes += most_bytes;
    compare_shards(setup, place, result, decodes);
  }

  void rebuild_on_host(const Setup& setup, const TileRegion& place) {
    bool& decodes = decodes_.emplace_back(true);
    const Chunk chunk{.tensor = setup.tensor, .tile = place.tile, .box = place.chunk.box()};
    const auto replay = [this, chunk, &decodes](Buffer& scratch) {
      const bool needs_live = job_.chain.starts[chunk.tensor].origin == Origin::kLive;
      const Bytes live = needs_live ? job_.live.read(chunk.tensor, chunk.box, scratch) : Bytes();
      try {
        return job_.chain.replay(chunk, live, scratch);
      } catch (const CorruptError&) {
        decodes = false;
        return Bytes();
      }
    };
    const View result = inputs.from_host(place.chunk, setup.format.bytes, replay);
    compare_shards(setup, place, Strided(result.address, place.chunk, setup.format.bytes), decodes);
  }

  void compare_shards(const Setup& setup, const TileRegion& place, const Strided& result,
                      const bool& decodes) {
    for_each_piece(setup, place, [&](const Piece& piece) {
      comparison.add(piece.cells, result.view(piece.region), setup.numbers.view(piece.region));
      pieces_.emplace_back(piece).decodes = &decodes;
    });
  }

  void finish_in_place() {
    const DecodedChanges decoded = decode_sparse(queue, in_place_);
    sums_.finish({}, [&](const Slice& slice) {
      for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
        ReplayedPart& result = results_[summed_parts_[slice.first + i]];
        result.live_sum += slice.chunks[i].after_sum;
        result.new_sum += slice.chunks[i].after_sum;
      }
    });
    for (std::size_t i = 0; i < in_place_.size(); ++i) {
      const Piece& piece = in_place_pieces_[i];
      results_[piece.part].new_sum += decoded.chunks[i].gain;
      deliver(piece, decoded.chunks[i].decodes, decoded.chunks[i].changes, decoded.memory);
    }
    write_delivered();
    summed_parts_.clear();
    in_place_.clear();
    in_place_pieces_.clear();
  }

  void apply(const Round& round) {
    const Queue::Mark mark = queue.mark();
    const DecodedChanges decoded = decode_sparse(queue, round.chunks);
    std::vector<WriteTask> tasks;
    for (std::size_t i = 0; i < round.chunks.size(); ++i) {
      if (decoded.chunks[i].decodes) {
        tasks.push_back({round.chunks[i].cells, decoded.chunks[i].changes});
      } else {
        *round.decodes[i] = false;
      }
    }
    write_changes(queue, tasks, WriteMode::kForward);
    queue.rewind(mark);
  }

  void collect_rebuilt(const Slice& slice) {
    for (std::size_t i = 0; i < slice.chunks.size(); ++i) {
      const Piece& piece = pieces_[slice.first + i];
      const Difference& found = slice.chunks[i];
      if (!job_.live.is_replica(piece.shard)) {
        results_[piece.part].live_sum += found.before_sum;
        results_[piece.part].new_sum += found.after_sum;
      }
      deliver(piece, *piece.decodes, found.changes, slice.memory);
    }
    write_delivered();
  }

  void deliver(const Piece& piece, bool decodes, const ChangeList& changes,
               const std::shared_ptr<const Memory>& memory) {
    if (!decodes) results_[piece.part].is_sound = false;
    if (!decodes || changes.count == 0) return;
    if (job_.target != nullptr) return writes_.push_back({piece.cells, changes});
    job_.patch->add(
        DevicePatch{piece.shard, piece.region, piece.cells.cell_bytes(), changes, memory});
  }

  void write_delivered() {
    if (writes_.empty()) return;
    queue.follow_all_streams();
    if (write_changes(queue, std::exchange(writes_, {}), WriteMode::kForward) == 0) return;
    for (ReplayedPart& result : results_) result.is_sound = false;
  }

  const ReplayJob& job_;
  Backend::Parts parts_;
  CallContext& context_;
  std::vector<ReplayedPart>& results_;
  std::vector<Coded> coded_;  // Of the chunk that is being added.
  std::vector<WriteTask> writes_;

  // Of the chunks that are decoded in place.
  Comparison sums_{queue};
  std::vector<std::size_t> summed_parts_;
  std::vector<CodedCells> in_place_;
  std::vector<Piece> in_place_pieces_;

  // Of those that are rebuilt.
  std::vector<Round> rounds_;
  std::vector<Piece> pieces_;
  std::deque<bool> decodes_;
};

}  // namespace

std::vector<ReplayedPart> CudaBackend::replay(const ReplayJob& job, Parts parts,
                                              CallContext& context) {
  std::vector<ReplayedPart> results(parts.size());
  run_waves<ReplayWave>(job.live.schema(), parts, job.doing, context, device_, job, parts, context,
                        results);
  return results;
}

}  // namespace sparsesync::cuda
