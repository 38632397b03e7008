#include "ranks/totals.h"

namespace sparsesync {
namespace {

std::size_t adder_of(std::size_t tensor, const GroupCall& call) {
  return tensor % static_cast<std::size_t>(call.ranks.size());
}

bool adds_up(std::size_t tensor, const GroupCall& call) {
  return adder_of(tensor, call) == static_cast<std::size_t>(call.ranks.rank());
}

// Every rank's sums of the tensors that this one adds up.
std::vector<PartSum> deal_sums(std::vector<PartSum> mine, const Schema& schema, GroupCall& call) {
  if (call.ranks.is_alone()) return mine;
  std::vector<Buffer> messages(static_cast<std::size_t>(call.ranks.size()));
  for (const PartSum& part : mine) {
    Buffer& out = messages[adder_of(part.tensor, call)];
    put_varint(out, 2 * part.tensor + (part.is_known ? 1 : 0));
    put_box(out, part.box);
    put_fixed(out, part.sum);
  }
  std::vector<PartSum> dealt;
  for (const Buffer& message : call.ranks.deal(std::move(messages))) {
    for (WireReader reader(message, kRankMessage); !reader.at_end();) {
      const std::uint64_t tagged = reader.varint();
      if (tagged / 2 >= schema.size()) reader.reject("it names an unknown tensor");
      dealt.push_back({tagged / 2, take_box(reader, whole_box(schema.cells(tagged / 2))),
                       reader.fixed<Sum>(), tagged % 2 == 1});
    }
  }
  return dealt;
}

// Each rank has the items of the tensors that it adds up, and gets those of the others.
template <typename ItemsOf>
void share_items(std::span<const std::size_t> tensors, ItemsOf items_of, GroupCall& call) {
  if (call.ranks.is_alone()) return;
  Buffer out;
  for (const std::size_t tensor : tensors) {
    if (!adds_up(tensor, call)) continue;
    for (const auto& item : items_of(tensor)) put_fixed(out, item);
  }
  const std::vector<Buffer> messages = call.ranks.gather(std::move(out));
  std::vector<WireReader> readers;
  readers.reserve(messages.size());
  for (const Buffer& message : messages) readers.emplace_back(message, kRankMessage);
  for (const std::size_t tensor : tensors) {
    WireReader& reader = readers[adder_of(tensor, call)];
    for (auto& item : items_of(tensor)) item = reader.fixed<std::decay_t<decltype(item)>>();
  }
}

TensorDigests digests_of(std::vector<PartSum> dealt, const Schema& schema,
                         std::span<const std::size_t> tensors, OnDoubt on_doubt, GroupCall& call) {
  std::vector<std::size_t> own(tensors.begin(), tensors.end());
  std::erase_if(own, [&](std::size_t tensor) { return !adds_up(tensor, call); });
  TensorDigests digests = add_up(schema, own, std::move(dealt), on_doubt);
  share_items(
      tensors, [&](std::size_t tensor) { return std::span(&digests[tensor], 1); }, call);
  return digests;
}

CutSums block_sums_of(std::vector<PartSum> dealt, const Schema& schema,
                      std::shared_ptr<const Cuts> cuts, GroupCall& call) {
  std::vector<Sum> sums = add_up_blocks(*cuts, std::move(dealt));
  const auto sums_of = [&](std::size_t tensor) {
    return std::span(sums).first(cuts->first_block(tensor + 1)).subspan(cuts->first_block(tensor));
  };
  share_items(schema.all(), sums_of, call);
  return {std::move(cuts), std::move(sums)};
}

TensorDigests total_of(std::vector<PartSum> mine, const Schema& schema,
                       std::span<const std::size_t> tensors, OnDoubt on_doubt, GroupCall& call) {
  return digests_of(deal_sums(std::move(mine), schema, call), schema, tensors, on_doubt, call);
}

}  // namespace

TensorDigests digest_together(const LiveWeights& live, GroupCall& call) {
  if (call.ranks.is_alone()) return live.add_up(live.followed(), live.measure(call));
  return total_of(live.measure(call), *live.schema(), live.followed(), OnDoubt::kGiveNone, call);
}

PassDigests add_up_together(PassSums mine, const UpdateBuilder& builder, GroupCall& call) {
  if (call.ranks.is_alone()) return add_up_alone(std::move(mine), builder);
  const auto total = [&](std::vector<PartSum> sums) {
    return total_of(std::move(sums), *builder.live().schema(), builder.open_tensors(),
                    OnDoubt::kGiveNone, call);
  };
  PassDigests found{total(std::move(mine.live))};
  if (mine.result) found.result = total(std::move(*mine.result));
  return found;
}

TensorDigests digest_together(const TensorMap& map, std::span<const std::size_t> tensors,
                              const Cuts* cuts, GroupCall& call) {
  return total_of(sum_parts(map, cut_parts(map.parts(tensors), cuts), call), map.schema(), tensors,
                  OnDoubt::kGiveNone, call);
}

TensorDigests add_up_together(std::vector<PartSum> mine, const Schema& schema, GroupCall& call) {
  return total_of(std::move(mine), schema, schema.all(), OnDoubt::kThrow, call);
}

CutSums sum_blocks_together(const TensorMap& map, std::shared_ptr<const Cuts> cuts,
                            GroupCall& call) {
  std::vector<PartSum> mine = sum_parts(map, cut_parts(map.parts(map.held()), cuts.get()), call);
  return block_sums_of(deal_sums(std::move(mine), map.schema(), call), map.schema(),
                       std::move(cuts), call);
}

ModelDigests digest_together(Source& source, const ExpectedSchema& expected, Sink* sink,
                             GroupCall& call) {
  const Schema& schema = *expected.schema;
  return {schema, total_of(sum_weights(source, expected, sink, call), schema, schema.all(),
                           OnDoubt::kThrow, call)};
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
  EncodeResult result;
  for (const Buffer& message : call.ranks.gather(std::move(out))) {
    WireReader reader(message, kRankMessage);
    result.changed += reader.varint();
    while (!reader.at_end()) result.table.buckets.push_back(take_bucket_ref(reader, schema));
  }

  const std::vector<std::size_t> all = schema.all();
  std::vector<PartSum> dealt = deal_sums(std::move(mine.new_sums), schema, call);
  if (options.cuts) result.cut_sums = block_sums_of(dealt, schema, options.cuts, call);
  result.table.digests = digests_of(std::move(dealt), schema, all, OnDoubt::kThrow, call);
  if (options.old != nullptr) {
    result.old_digests = total_of(std::move(mine.old_sums), schema, all, OnDoubt::kThrow, call);
  }
  finish_table(result, std::move(mine.twins), options);
  return result;
}

}  // namespace sparsesync
