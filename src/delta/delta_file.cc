#include "delta/delta_file.h"

#include "base/fail.h"
#include "delta/digests.h"
#include "delta/encoder.h"
#include "format/frame.h"

namespace sparsesync {
namespace {

Bytes next_frame(WireReader& reader) {
  const Bytes header = WireReader(reader).bytes(kFrameHeaderBytes);
  return reader.bytes(frame_bytes(header));
}

void require_delta_signature(Bytes bytes, std::string_view what) {
  if (starts_with_frame(bytes, FrameKind::kSchema)) return;
  if (bytes.size() > 8 && bytes[8] == '{' && load<std::uint64_t>(bytes.data()) < bytes.size()) {
    fail<CorruptError>("{} is a safetensors file, not a delta. Check the order of the arguments.",
                       what);
  }
  fail<CorruptError>("{} is not a sparsesync delta, or its start is damaged.", what);
}

}  // namespace

DeltaSummary write_delta(Source& old_weights, Source& new_weights, const DiffOptions& options,
                         const std::function<void(Bytes)>& append) {
  CallContext context(options.threads, Deadline(options.call));
  std::optional<Schema> new_names;  // Few sources ask.
  old_weights.choose_names([&](std::string_view name) {
    if (!new_names) new_names = Schema::of(new_weights.shards());
    return new_names->find(checkpoint_name(name)).has_value();
  });
  Snapshot copy({});
  const bool needs_copy = old_weights.is_one_pass();
  if (needs_copy) digest_weights(old_weights, context, {}, &copy);
  const Source& old_source = needs_copy ? copy.arrays() : old_weights;
  const Schema schema = Schema::of(old_source.shards());
  const TensorMap old(old_source, schema);
  choose_names(new_weights, schema);

  DeltaSummary summary{.elements = schema.total_cells(), .dense_bytes = schema.dense_bytes()};
  const auto write = [&](const Buffer& bytes) {
    append(bytes);
    summary.bytes += bytes.size();
  };
  write(make_schema_frame(schema));
  const MismatchWording wording{"the old weights", "the new weights",
                                "A delta needs the same names, dtypes and shapes on both sides."};
  const EncodeOptions how{
      .expected = {&schema, Casting::kNone, wording}, .old = &old, .profile = options.profile};
  EncodedShare all = encode(new_weights, how, write, context);
  const Schema& tensors = *how.expected.schema;
  EncodeResult encoded{
      {.digests = add_up(tensors, std::move(all.new_sums)), .buckets = std::move(all.buckets)},
      all.changed,
      add_up(tensors, std::move(all.old_sums))};
  finish_table(encoded, std::move(all.twins), how);
  write(make_table_frame(encoded.table));
  summary.changed = encoded.changed;
  summary.from = encoded.table.from.value();
  summary.to = encoded.table.to;
  return summary;
}

std::shared_ptr<const Payloads> read_delta(const SharedBytes& delta, std::string_view what) {
  require_delta_signature(delta.bytes, what);
  WireReader reader(delta.bytes, what);
  auto schema = std::make_shared<const Schema>(parse_schema_frame(next_frame(reader), what));
  const Bytes rest = reader.rest();
  while (!starts_with_frame(reader.rest(), FrameKind::kTable)) next_frame(reader);
  auto table = std::make_shared<const Table>(parse_table_frame(reader.rest(), *schema, what));
  if (!table->from) reader.reject("it is an anchor, which only a stream can hold");
  auto payloads = std::make_shared<Payloads>(schema, table);
  WireReader buckets(rest.first(rest.size() - reader.rest().size()), what);
  for (const BucketRef& ref : table->buckets) {
    payloads->add_bucket({buckets.bytes(ref.bytes), delta.owner}, ref, what);
  }
  buckets.expect_end();
  payloads->sort();
  return payloads;
}

void require_base(const Table& table, const Hash128& digest, std::string_view weights,
                  std::string_view delta) {
  if (digest == table.from) return;
  if (digest == table.to) {
    fail<MismatchError>("{} has been applied to {} already. Leave it out.", delta, weights);
  }
  fail<MismatchError>(
      "wrong base: {} leads from the digest {}, but that of {} is {}. Apply it to the weights that "
      "it was made from.",
      delta, to_hex(table.from.value()), weights, to_hex(digest));
}

}  // namespace sparsesync
