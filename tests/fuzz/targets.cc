#include "fuzz/targets.h"

#include "base/compress.h"
#include "checkpoint/file_style.h"
#include "codec/chunk.h"
#include "delta/delta_file.h"
#include "delta/split.h"
#include "format/cut_sums.h"
#include "format/frame.h"
#include "format/keys.h"
#include "fuzz/device_targets.h"
#include "fuzz/network_targets.h"
#include "mirror/journal.h"
#include "mirror/mirror_folder.h"
#include "model/config.h"
#include "ranks/shard_assignment.h"
#include "ranks/totals.h"
#include "sparsesync/error.h"
#include "stream/router.h"
#include "support/model.h"
#include "support/thread_group.h"
#include "tensor/patch.h"

namespace sparsesync::test {
namespace {

constexpr std::string_view kWhat = "the input";

Buffer buffer_of(std::string_view text) {
  return {text.begin(), text.end()};
}

Model old_model() {
  static const Model model = [] {
    Random random(1);
    return Model()
        .add("a", DType::kBF16, {12, 50}, random)
        .add("b", DType::kF32, {40}, random)
        .add("c", DType::kF4, {2, 3, 4}, random)
        .add("d", DType::kI64, {}, random)
        .add("e", DType::kU8, {0, 3}, random);
  }();
  return model;
}

Model new_model(double share) {
  Model model = old_model();
  Random random(2);
  model.train(random, share);
  return model;
}

const Schema& model_schema() {
  static const Schema schema = Schema::of(old_model().open()->shards());
  return schema;
}

Buffer old_cells_for(DType dtype, std::size_t cells) {
  static std::map<DType, Buffer> most;
  if (!most.contains(dtype)) {
    Random random(3);
    most[dtype] = Model().add("w", dtype, {2048}, random)["w"].bytes;
  }
  return {most[dtype].data(), most[dtype].data() + 4 * cells * cell_bytes(dtype)};
}

// A dtype, a number of cells in fours, and a payload.
void parse_chunk(Bytes input) {
  WireReader reader(input, kWhat);
  const auto dtype = static_cast<DType>(reader.fixed<std::uint8_t>() % kDTypeCount);
  const Buffer old = old_cells_for(dtype, 1 + reader.fixed<std::uint8_t>());
  DecodedChunk decoded;
  CachePrefetch ahead(old);
  decode_chunk(dtype, reader.rest(), old, ahead, decoded);
  Buffer cells = old;
  if (decoded.is_sparse) decoded.changes.apply_to(cells.data(), cell_bytes(dtype));
}

std::vector<Buffer> valid_chunks() {
  std::vector<Buffer> inputs;
  Random random(4);
  for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF8E4M3, DType::kI64}) {
    const Buffer old = old_cells_for(dtype, 256);
    const Buffer head = {static_cast<std::uint8_t>(dtype), 255};
    put_bytes(inputs.emplace_back(head), encode_whole_chunk(dtype, old));
    for (const std::uint64_t percent : {3, 30, 100}) {
      Buffer next = old;
      for (std::size_t at = 0; at < next.size(); at += cell_bytes(dtype)) {
        // Favouring some exponents makes classes worth their cost.
        const bool is_favoured = percent == 100 || (next[at + cell_bytes(dtype) - 1] & 0x7F) < 0x3C;
        if (is_favoured && random() % 100 < percent) next[at] += 1 + random() % 3;
      }
      ChangeScan scan;
      CachePrefetch ahead(old);
      scan.start(cell_format(dtype), old);
      scan.add_strip(next.data(), ahead);
      put_bytes(inputs.emplace_back(head), encode_chunk(scan, next, ahead));
    }
  }
  return inputs;
}

// A bucket's directory and runs, and the end of a table: its twins and any further buckets.
void parse_delta(Bytes input) {
  WireReader reader(input, kWhat);
  Model model = old_model();
  const Buffer runs = make_frame(FrameKind::kRuns, reader.sized());
  Buffer directory;
  put_fixed(directory, checksum_of(runs));
  put_bytes(directory, reader.sized());
  directory = make_frame(FrameKind::kDirectory, directory);

  CallContext context(1, Deadline());
  static const ModelDigests from = digest_weights(*model.open(), context);
  static const ModelDigests to = digest_weights(*new_model(0.05).open(), context);
  const Buffer plain =
      make_table_frame({.from = from.digest(), .to = to.digest(), .digests = to.digests});
  const Bytes body = only_frame(plain, FrameKind::kTable, kWhat).body;
  Buffer table(body.begin(), body.end() - 2);
  put_bytes(table, reader.sized());
  put_bucket_ref(
      table, {0, directory.size() + runs.size(), directory.size(), checksum_of(directory), 0, 4});

  static const Buffer schema_frame = make_schema_frame(model_schema());
  Buffer file = schema_frame;
  put_bytes(file, directory);
  put_bytes(file, runs);
  put_frame(file, FrameKind::kTable, table);
  put_bytes(file, reader.rest());
  try {
    sparsesync::apply(*model.open(), file);
  } catch (const Error&) {
    if (model != old_model()) throw std::logic_error("a failed apply changed the weights");
    throw;
  }
  if (model != new_model(0.05)) throw std::logic_error("apply gave the wrong weights");
}

std::vector<Buffer> valid_deltas() {
  Model old = old_model();
  Model next = new_model(0.05);
  std::vector<Shard> halves = next.shards();
  halves[0].view.shape[0] = 6;
  halves.push_back(halves[0]);
  halves.back().offset = {6, 0};
  halves.back().view.data = &next["a"].bytes[600];
  std::vector<Buffer> inputs;
  for (const std::vector<Shard>& shards : {next.shards(), halves}) {
    const Buffer file = diff(*old.open(), *open_arrays(shards));
    Bytes rest = file;
    take_frame(rest, FrameKind::kSchema, kWhat);
    const Bytes directory = take_frame(rest, FrameKind::kDirectory, kWhat).body.subspan(8);
    Buffer& input = inputs.emplace_back();
    put_sized(input, take_frame(rest, FrameKind::kRuns, kWhat).body);
    put_sized(input, directory);
    put_sized(input, Buffer{0, 1});
  }
  return inputs;
}

// A schema, and then a table for it. The first byte says whether the schema is compressed already.
void parse_schema_and_table(Bytes input) {
  WireReader reader(input, kWhat);
  const bool is_compressed = reader.fixed<std::uint8_t>() % 2 == 1;
  Buffer scratch;
  const Bytes packed =
      is_compressed ? reader.sized() : compress(reader.sized(), Content::kNoise, scratch);
  const Schema schema = parse_schema_frame(make_frame(FrameKind::kSchema, packed), kWhat);
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    const TileGrid grid(schema.cells(tensor));
    if (grid.count() > 0 && volume(grid.tile(grid.count() - 1).extent) > kTileCells) {
      throw std::logic_error("a tile is too large");
    }
  }
  const TensorDigests digests(schema.size());
  Buffer table = {0, 0};
  put_fixed(table, model_digest(schema, digests));
  table.resize(table.size() + 8 * digests.size());
  put_bytes(table, reader.rest());
  keys::buckets({}, parse_table_frame(make_frame(FrameKind::kTable, table), schema, kWhat));
}

std::vector<Buffer> valid_schemas_and_tables() {
  Buffer plain;
  put_schema(plain, Schema({{"a", DType::kBF16, {3, 400}},
                            {"b", DType::kBF16, {3, 400}},
                            {"c.d", DType::kF4, {6}}}));
  Buffer scratch;
  std::vector<Buffer> inputs = {{0}, {1}};
  put_sized(inputs[0], plain);
  put_sized(inputs[1], compress(plain, Content::kText, scratch));
  for (Buffer& input : inputs) {
    put_bytes(input, Buffer{1, 1, 0, 1});
    put_bucket_ref(input, {2, 100, 30, 77, 0, 2});
  }
  return inputs;
}

Schema cut_schema() {
  return Schema(
      {{"a", DType::kBF16, {6, 400}}, {"b", DType::kBF16, {6, 400}}, {"c", DType::kF4, {6}}});
}

// The input is the bodies of both frames. Sums of zero add up to the digests.
void parse_cuts(Bytes input) {
  WireReader reader(input, kWhat);
  Buffer object = make_frame(FrameKind::kCuts, reader.sized());
  put_frame(object, FrameKind::kBlockSums, reader.rest());
  const Schema schema = cut_schema();
  const CutSums sums =
      parse_cuts_object(object, schema, TensorDigests(schema.size(), tensor_digest({})), kWhat);
  for (std::size_t tensor = 0; tensor < schema.size(); ++tensor) {
    if (sums.cuts->grid(tensor) != nullptr &&
        sums.sum_of(tensor, whole_box(schema.cells(tensor))) != Sum()) {
      throw std::logic_error("the blocks do not make up the tensor");
    }
  }
}

std::vector<Buffer> valid_cuts() {
  const auto cuts = choose_cuts(Split({{"[ab]", std::vector{2, 3}}}), cut_schema());
  const Buffer object = make_cuts_object({cuts, std::vector<Sum>(cuts->block_count())});
  Bytes rest = object;
  Buffer input;
  put_sized(input, take_frame(rest, FrameKind::kCuts, kWhat).body);
  put_bytes(input, take_frame(rest, FrameKind::kBlockSums, kWhat).body);
  return {input};
}

void encode_with(const std::shared_ptr<Group>& group) {
  Model model = old_model();
  GroupCall call(1, Deadline(), group);
  call.ranks.all_or_none([&] {
    const std::shared_ptr<Target> weights = model.open();
    const std::shared_ptr<const ShardAssignment> assignment =
        assign_shards(*weights, nullptr, call);
    encode_together(
        *weights,
        {.expected = {.schema = &model_schema(), .replicas = &assignment->is_replica},
         .cuts = choose_cuts(2, model_schema())},
        [](const Buffer&) {}, call);
  });
}

// What rank 1 of two says in each exchange.
const std::vector<Buffer>& recorded_messages() {
  static const std::vector<Buffer> messages = [] {
    std::vector<Buffer> said;
    Ranks ranks(2);
    ranks.on_sent = [&](int rank, const Buffer& message) {
      if (rank == 1) said.push_back(message);
    };
    ranks.run([&](int rank) { encode_with(ranks.group(rank)); });
    return said;
  }();
  return messages;
}

// The other rank says what was recorded, except in one exchange.
class Replayed final : public Group {
 public:
  Replayed(std::size_t exchange, Bytes other) : messages_(recorded_messages()) {
    if (exchange < messages_.size()) messages_[exchange].assign(other.begin(), other.end());
  }
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 2; }
  std::vector<Buffer> all_gather(Buffer message, const Deadline& /*deadline*/) override {
    return {message, messages_[std::min(next_++, messages_.size() - 1)]};
  }

 private:
  std::vector<Buffer> messages_;
  std::size_t next_ = 0;
};

// The number of the exchange, and then the message.
void parse_contribution(Bytes input) {
  WireReader reader(input, kWhat);
  const auto exchange = reader.fixed<std::uint8_t>();
  try {
    encode_with(std::make_shared<Replayed>(exchange, reader.rest()));
  } catch (const std::invalid_argument&) {
    // The ranks are out of step.
  }
}

std::vector<Buffer> valid_contributions() {
  std::vector<Buffer> inputs;
  for (const Buffer& message : recorded_messages()) {
    inputs.push_back({static_cast<std::uint8_t>(inputs.size())});
    put_bytes(inputs.back(), message);
  }
  return inputs;
}

// The number of data bytes, and then the header's text. Or else a whole file.
void parse_safetensors(Bytes input) {
  WireReader reader(input, kWhat);
  const auto data_bytes = reader.fixed<std::uint16_t>();
  Buffer content;
  if (data_bytes % 2 == 0) put_fixed<std::uint64_t>(content, reader.rest().size());
  put_bytes(content, reader.rest());
  static const File file = File::temporary(std::nullopt);
  file.write_at(0, content);
  file.resize(content.size() + data_bytes / 2);
  for (const StoredTensor& tensor : read_layout(file).tensors) {
    if (tensor.offset + tensor_bytes(tensor.spec.dtype, tensor.spec.shape) > file.size()) {
      throw std::logic_error("a tensor lies outside its file");
    }
  }
}

std::vector<Buffer> valid_safetensors() {
  const FileLayout layout = make_layout(model_schema().tensors());
  std::vector<Buffer> inputs(2);
  for (std::size_t is_whole = 0; is_whole < 2; ++is_whole) {
    put_fixed<std::uint16_t>(inputs[is_whole],
                             2 * (layout.file_bytes - layout.header.size()) + is_whole);
    put_bytes(inputs[is_whole], Bytes(layout.header).subspan(is_whole == 1 ? 0 : 8));
  }
  return inputs;
}

void require_plain(std::string_view name) {
  if (name.empty() || name == ".." || name.find('/') != std::string_view::npos) {
    throw std::logic_error("a file name leads out of its folder");
  }
}

// The JSON files in a folder: a checkpoint's index, a mirror's state, a style and a config.
void parse_folder_file(Bytes input) {
  WireReader reader(input, kWhat);
  const int kind = reader.fixed<std::uint8_t>() % 4;
  Buffer content(reader.rest().begin(), reader.rest().end());
  if (kind == 0) {
    for (const auto& entry : parse_weight_map(content, kWhat)) require_plain(entry.second);
  } else if (kind == 1) {
    for (const std::string& name : parse_mirror_state(content, kWhat).owned) {
      for (const fs::path& piece : side_file_path(name)) require_plain(piece.native());
    }
  } else if (kind == 2) {
    SideFiles files = {{kStyleFileName, content}};
    require_plain(take_style_file(files).file_name);
  } else {
    quantization_config_in(content);
    set_config_dtype(content, DType::kBF16);
    set_quantization_config(content, {{"quant_method", "fp8"}});
  }
}

std::vector<Buffer> valid_folder_files() {
  const std::string index = R"({"metadata": {}, "weight_map": {"a": "./one.safetensors"}})";
  std::string wide = "0\xFF\xFE";
  for (const char character : index) wide += {character, '\0'};
  return {
      buffer_of("0" + index),
      buffer_of(wide),
      buffer_of(R"(2{"file": "a.safetensors", "metadata": {"a": "b"}})"),
      buffer_of(R"(3{"dtype": "float32", "limit": Infinity})"),
      buffer_of(R"(3{"quantization_config": {"scale_fmt": "ue8m0"}})"),
      buffer_of(
          R"(1{"format": 1, "version": 3, "stream": "0123456789abcdef", "digest": "", "files": ["config.json"]})")};
}

// A frame's kind, and its body. Any other first byte stands for a key.
void route_through(const SpanList& list) {
  std::vector<Edge> spans;
  for (const DataRef& span : list.spans) spans.push_back(edge_of(span));
  std::uint64_t at = 0;
  for (const Edge& edge :
       Router(spans, 100, 1).find({0, list.version}).value_or(Path{{0, list.version}})) {
    if (std::exchange(at, edge.to) != edge.from) throw std::logic_error("the path has a gap");
  }
  if (at != list.version) throw std::logic_error("the path ends early");
}

void parse_record(Bytes input) {
  WireReader reader(input, kWhat);
  const auto kind = static_cast<FrameKind>(reader.fixed<std::uint8_t>());
  const Buffer frame = make_frame(kind, reader.rest());
  if (kind == FrameKind::kManifest) {
    parse_manifest(frame, 1, kWhat);
  } else if (kind == FrameKind::kAnchor) {
    parse_anchor_record(frame, 1, kWhat);
  } else if (kind == FrameKind::kIndex) {
    parse_index(frame, kWhat);
  } else if (kind == FrameKind::kSpanList) {
    route_through(parse_span_list(frame, kWhat));
  } else if (kind == FrameKind::kFile) {
    parse_side_file_frame(frame, limits::kMiB, kWhat);
  } else if (kind == FrameKind::kFileList) {
    for (const auto& entry : parse_file_list(frame, kWhat)) require_plain(entry.first);
  } else {
    keys::attempt_of(text_of(reader.rest()));
  }
}

std::vector<Buffer> valid_records() {
  const std::string hash(32, 'a');
  const MetaRef meta{hash, 50};
  const DataRef payload{{1, false, 5}, 60, 7, 800};
  std::vector<Buffer> inputs = {buffer_of("k" + keys::table(payload.attempt))};
  for (const Buffer& frame :
       {make_record(
            Manifest{1, 1, 2, 3, hash, R"({"step":1})", meta, meta, VersionKind::kDelta, payload}),
        make_record(AnchorRecord{1, payload}), make_record(Index{9, {2, 4}}),
        make_record(
            SpanList{1, 9, 2, {{{4, true, 5}, 60, 7, 80, 0}, {{8, true, 6}, 60, 7, 80, 4}}}),
        make_record(FileList{{"config.json", {meta, hash}}}),
        make_side_file_frame(bytes_of(hash))}) {
    const auto kind = static_cast<FrameKind>(frame[5]);
    put_bytes(inputs.emplace_back(1, frame[5]), only_frame(frame, kind, kWhat).body);
  }
  return inputs;
}

void parse_journal(Bytes input) {
  Model model = old_model();
  replay_journal(make_frame(FrameKind::kJournal, input), *model.open());
}

std::vector<Buffer> valid_journals() {
  Buffer body;
  put_patch(body, {0, {{2, 10}, {5, 20}}, {3, 99}, Buffer(4), Buffer(4, 1)});
  put_patch(body, {3, {}, {}, Buffer(8), Buffer(8, 1)});
  return {body};
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> targets = {
      {"chunk", parse_chunk, valid_chunks},
      {"device_chunk", parse_chunk_on_device, valid_device_chunks},
      {"delta", parse_delta, valid_deltas},
      {"schema_and_table", parse_schema_and_table, valid_schemas_and_tables},
      {"cuts", parse_cuts, valid_cuts},
      {"contribution", parse_contribution, valid_contributions},
      {"safetensors", parse_safetensors, valid_safetensors},
      {"folder_file", parse_folder_file, valid_folder_files},
      {"record", parse_record, valid_records},
      {"journal", parse_journal, valid_journals},
      {"network", parse_message, valid_messages},
  };
  return targets;
}

}  // namespace sparsesync::test
