#include "delta/encoder.h"

#include <set>
#include <tuple>

#include "base/fail.h"
#include "codec/chunk.h"
#include "delta/twins.h"
#include "kernels/cast.h"

namespace sparsesync {
namespace {

enum class Role : std::uint8_t {
  kCoded,
  kTwin,     // Scanned, but another tensor's chunks serve it.
  kReplica,  // Only summed.
};

struct CodedChunk {
  Sum old_sum;
  Sum new_sum;
  std::uint64_t changed = 0;
  Buffer payload;
};

struct Scratch {
  Buffer given;
  Buffer cast;
  Buffer old;
  ChangeScan scan;
};

// The strips are scanned and summed in step.
ReadAhead read_ahead_of(const ChangeScan& scan, Bytes given) {
  const bool is_classed = scan.format().exponent_mask != 0;
  return {scan.old_cells(), given, ChangeScan::kPasses + 1, is_classed ? 1U : 0U};
}

class Encoder {
 public:
  Encoder(Source& weights, const EncodeOptions& options, const BucketSink& sink, Work& work)
      : weights_(weights),
        options_(options),
        schema_(*options.expected.schema),
        work_(work),
        buckets_(schema_, static_cast<std::uint64_t>(work.team.rank()), options.bucket_bytes, sink),
        is_twin_(schema_.size()),
        is_started_(schema_.size()) {}

  Contribution run() {
    Intake intake(weights_, options_.expected, share_of(work_.team));
    add_twins(options_.twins);
    do {
      encode_batch(intake.take_batch());
    } while (weights_.advance());
    intake.finish();
    result_.buckets = buckets_.finish();
    return std::move(result_);
  }

 private:
  void add_twins(const std::vector<Twin>& twins) {
    for (const Twin& twin : twins) {
      // Tied tensors may be cast to different dtypes, or have come in an earlier batch.
      if (!are_alike(schema_[twin.tensor], schema_[twin.original]) || is_started_[twin.tensor] ||
          is_started_[twin.original]) {
        continue;
      }
      is_twin_[twin.tensor] = true;
      result_.twins.push_back(twin);
    }
  }

  Role role_of(const Part& part) {
    is_started_[part.tensor] = true;
    const bool is_replica =
        weights_.is_one_pass()
            ? !seen_.emplace(part.tensor, part.box.offset, part.box.extent).second
            : part.is_replica;
    if (is_replica) return Role::kReplica;
    return is_twin_[part.tensor] ? Role::kTwin : Role::kCoded;
  }

  void encode_batch(const std::vector<Part>& parts) {
    if (options_.twins.empty() && work_.team.is_alone()) {
      add_twins(find_tied_twins(weights_.shards(), parts, options_.old, options_.old_digests));
    }
    std::vector<Role> roles;
    roles.reserve(parts.size());
    for (const Part& part : parts) roles.push_back(role_of(part));
    std::vector<Sum> old_sums(parts.size());
    std::vector<Sum> new_sums(parts.size());
    map_chunks(
        schema_, parts, work_, "encoding the weights",
        [&](const Chunk& chunk) { return code(chunk, parts[chunk.part].shard, roles[chunk.part]); },
        [&](const Chunk& chunk, CodedChunk& coded) {
          old_sums[chunk.part] += coded.old_sum;
          new_sums[chunk.part] += coded.new_sum;
          result_.changed += coded.changed;
          if (coded.payload.empty()) return;
          buckets_.add(parts[chunk.part], chunk.tile, coded.payload, coded.changed);
        });
    for (std::size_t i = 0; i < parts.size(); ++i) {
      result_.new_sums.push_back({parts[i].tensor, parts[i].box, new_sums[i]});
      if (roles[i] == Role::kReplica) continue;
      result_.old_sums.push_back({parts[i].tensor, parts[i].box, old_sums[i]});
    }
  }

  [[nodiscard]] CodedChunk code(const Chunk& chunk, std::size_t shard, Role role) const {
    thread_local Scratch scratch;
    const TensorSpec& tensor = schema_[chunk.tensor];
    const bool is_lost = !options_.is_lost.empty() && options_.is_lost[chunk.tensor];
    const bool is_relative = options_.old != nullptr && role != Role::kReplica && !is_lost;
    if (is_relative) {
      scratch.scan.start(scan_format(tensor.dtype, options_.profile),
                         options_.old->read(chunk.tensor, chunk.box, scratch.old));
    }
    const BoxSums sums(tensor, chunk.box);
    CodedChunk coded;
    const Bytes given = weights_.read(shard, chunk.box, scratch.given);
    ReadAhead ahead = is_relative ? read_ahead_of(scratch.scan, given) : ReadAhead(given);
    const Bytes cells =
        read_strips(chunk, shard, given, sums, is_relative, ahead, scratch, coded.new_sum);
    if (role == Role::kReplica) return coded;
    if (!is_relative) {
      coded.changed = volume(chunk.box.extent);
      if (role == Role::kCoded) coded.payload = encode_whole_chunk(tensor.dtype, cells);
      return coded;
    }
    const Changes& changes = scratch.scan.changes();
    coded.changed = changes.count;
    coded.old_sum = is_dense(scratch.scan) ? sums.of_cells(scratch.scan.old_cells())
                                           : coded.new_sum - sums.of_changes(changes);
    if (changes.count == 0) return coded;
    if (role == Role::kCoded) coded.payload = encode_chunk(scratch.scan, cells, ahead);
    if (options_.snapshot != nullptr) {
      options_.snapshot->patch(chunk, scratch.scan, cells, *options_.undo);
    }
    return coded;
  }

  // Casts, compares and sums each strip while it is in L1. Returns the chunk's new cells.
  Bytes read_strips(const Chunk& chunk, std::size_t shard, Bytes given, const BoxSums& sums,
                    bool compares, ReadAhead& ahead, Scratch& scratch, Sum& sum) const {
    const DType from = weights_.shards()[shard].dtype;
    const DType to = schema_[chunk.tensor].dtype;
    const std::size_t width = cell_bytes(to);
    const std::size_t count = volume(chunk.box.extent);
    std::uint8_t* cast = from == to ? nullptr : room_for(scratch.cast, count * width);
    const Bytes cells = cast == nullptr ? given : Bytes(cast, count * width);
    for (std::size_t first = 0; first < count; first += ChangeScan::kStripCells) {
      const std::size_t strip = std::min(ChangeScan::kStripCells, count - first);
      if (cast != nullptr) {
        kernels::cast_cells(from, &given[first * cell_bytes(from)], strip, to,
                            cast + first * width);
      }
      if (compares) scratch.scan.add_strip(&cells[first * width], ahead);
      if (sums.is_range()) sum += sums.of_strip(&cells[first * width], first, strip, ahead);
    }
    if (!sums.is_range()) sum = sums.of_cells(cells, ahead);
    return cells;
  }

  Source& weights_;
  const EncodeOptions& options_;
  const Schema& schema_;
  Work& work_;
  BucketBuilder buckets_;
  std::vector<bool> is_twin_;
  std::vector<bool> is_started_;
  std::set<std::tuple<std::size_t, Shape, Shape>> seen_;
  Contribution result_;
};

}  // namespace

Encoded encode(Source& weights, const EncodeOptions& options, const BucketSink& sink, Work& work) {
  const Schema& schema = *options.expected.schema;
  Encoded encoded = merge_contributions(Encoder(weights, options, sink, work).run(), schema,
                                        options.old == nullptr, work);
  const TensorDigests& before =
      options.old_digests != nullptr ? *options.old_digests : encoded.old_digests;
  for (const auto& [tensor, original] : encoded.table.twins) {
    if (encoded.table.digests[tensor] == encoded.table.digests[original] &&
        (before.empty() || before[tensor] == before[original])) {
      continue;
    }
    fail<MismatchError>("tensor {} changed while it was being read. Hold the weights still.",
                        quote(schema[tensor].name));
  }
  encoded.table.profile = options.profile;
  return encoded;
}

}  // namespace sparsesync
