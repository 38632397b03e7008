#include "delta/contribution.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/fail.h"
#include "tensor/patch.h"

namespace sparsesync {
namespace {

void put_sums(Buffer& out, const std::vector<PartSum>& sums) {
  put_varint(out, sums.size());
  for (const PartSum& part : sums) {
    put_varint(out, part.tensor);
    put_box(out, part.box);
    put_fixed(out, part.sum);
  }
}

std::size_t take_tensor(WireReader& reader, const Schema& schema) {
  const std::uint64_t tensor = reader.varint();
  if (tensor >= schema.size()) reader.reject("it names an unknown tensor");
  return tensor;
}

void take_sums(WireReader& reader, const Schema& schema, std::vector<PartSum>& sums) {
  for (std::uint64_t left = reader.count(); left > 0; --left) {
    const std::size_t tensor = take_tensor(reader, schema);
    sums.push_back(
        {tensor, take_box(reader, whole_box(schema.cells(tensor))), reader.fixed<Sum>()});
  }
}

Buffer serialize(const Contribution& mine) {
  Buffer out;
  put_sums(out, mine.old_sums);
  put_sums(out, mine.new_sums);
  put_varint(out, mine.twins.size());
  for (const Twin& twin : mine.twins) {
    put_varint(out, twin.tensor);
    put_varint(out, twin.original);
  }
  put_varint(out, mine.buckets.size());
  for (const BucketRef& bucket : mine.buckets) put_bucket_ref(out, bucket);
  put_varint(out, mine.changed);
  return out;
}

void append(Bytes message, const Schema& schema, Contribution& all) {
  WireReader reader(message, "another rank's message");
  take_sums(reader, schema, all.old_sums);
  take_sums(reader, schema, all.new_sums);
  for (std::uint64_t left = reader.count(); left > 0; --left) {
    all.twins.push_back({take_tensor(reader, schema), take_tensor(reader, schema)});
  }
  for (std::uint64_t left = reader.count(); left > 0; --left) {
    all.buckets.push_back(take_bucket_ref(reader, schema));
  }
  all.changed += reader.varint();
  reader.expect_end();
}

// A chunk that two writers coded would be applied twice.
void require_one_writer_each(const Schema& schema, const std::vector<PartSum>& coded) {
  std::set<std::tuple<std::size_t, Shape, Shape>> seen;
  for (const PartSum& part : coded) {
    if (volume(part.box.extent) == 0) continue;
    if (seen.emplace(part.tensor, part.box.offset, part.box.extent).second) continue;
    fail<MismatchError>("several ranks pass {} of tensor {}. Pass it on one of them.",
                        describe(part.box), quote(schema[part.tensor].name));
  }
}

}  // namespace

Encoded merge_contributions(const Contribution& mine, const Schema& schema, bool is_anchor,
                            Group& group, const Deadline& deadline) {
  Contribution all;
  for (const Buffer& message : group.all_gather(serialize(mine), deadline.for_waiting())) {
    append(message, schema, all);
  }
  if (group.size() > 1) require_one_writer_each(schema, all.old_sums);
  Table table;
  table.digests = add_up(schema, std::move(all.new_sums));
  table.to = model_digest(schema, table.digests);
  const TensorDigests old_digests = add_up(schema, std::move(all.old_sums));
  if (!is_anchor) table.from = model_digest(schema, old_digests);
  std::sort(all.twins.begin(), all.twins.end(),
            [](const Twin& a, const Twin& b) { return a.tensor < b.tensor; });
  for (const Twin& twin : all.twins) {
    if (table.digests[twin.tensor] == table.digests[twin.original] &&
        old_digests[twin.tensor] == old_digests[twin.original]) {
      continue;
    }
    fail<MismatchError>("tensor {} changed while it was being read. Hold the weights still.",
                        quote(schema[twin.tensor].name));
  }
  table.twins = std::move(all.twins);
  table.buckets = std::move(all.buckets);
  return {std::move(table), all.changed};
}

}  // namespace sparsesync
