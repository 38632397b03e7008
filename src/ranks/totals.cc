#include "ranks/totals.h"

namespace sparsesync {

std::vector<PartSum> gather_sums(std::vector<PartSum> mine, const Schema& schema, GroupCall& call) {
  if (call.ranks.is_alone()) return mine;
  Buffer out;
  for (const PartSum& part : mine) {
    put_varint(out, 2 * part.tensor + (part.is_known ? 1 : 0));
    put_box(out, part.box);
    put_fixed(out, part.sum);
  }
  std::vector<PartSum> all;
  for (const Buffer& message : call.ranks.gather(std::move(out))) {
    for (WireReader reader(message, kRankMessage); !reader.at_end();) {
      const std::uint64_t tagged = reader.varint();
      if (tagged / 2 >= schema.size()) reader.reject("it names an unknown tensor");
      all.push_back({tagged / 2, take_box(reader, whole_box(schema.cells(tagged / 2))),
                     reader.fixed<Sum>(), tagged % 2 == 1});
    }
  }
  return all;
}

PassSums gather_sums(PassSums mine, const Schema& schema, GroupCall& call) {
  PassSums all{gather_sums(std::move(mine.live), schema, call)};
  if (mine.result) all.result = gather_sums(std::move(*mine.result), schema, call);
  return all;
}

TensorDigests digest_together(const TensorMap& map, std::span<const std::size_t> tensors,
                              GroupCall& call) {
  return add_up_some(map.schema(), tensors,
                     gather_sums(sum_tensors(map, tensors, call), map.schema(), call));
}

ModelDigests digest_together(Source& source, const ExpectedSchema& expected, Sink* sink,
                             GroupCall& call) {
  const Schema& schema = *expected.schema;
  return {schema,
          add_up(schema, gather_sums(sum_weights(source, expected, sink, call), schema, call))};
}

EncodeResult encode_together(Source& weights, EncodeOptions options, const BucketSink& sink,
                             GroupCall& call) {
  const Schema& schema = *options.expected.schema;
  options.expected.coverage = call.ranks.coverage();
  options.writer = static_cast<std::uint64_t>(call.ranks.rank());
  EncodedShare mine = encode(weights, options, sink, call);
  Buffer out;
  put_varint(out, mine.changed);
  for (const BucketRef& bucket : mine.buckets) put_bucket_ref(out, bucket);
  EncodedShare all{.twins = std::move(mine.twins)};
  for (const Buffer& message : call.ranks.gather(std::move(out))) {
    WireReader reader(message, kRankMessage);
    all.changed += reader.varint();
    while (!reader.at_end()) all.buckets.push_back(take_bucket_ref(reader, schema));
  }
  all.new_sums = gather_sums(std::move(mine.new_sums), schema, call);
  if (options.old != nullptr) all.old_sums = gather_sums(std::move(mine.old_sums), schema, call);
  return make_table(std::move(all), options);
}

}  // namespace sparsesync
