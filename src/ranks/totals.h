#pragma once

#include "delta/encoder.h"
#include "delta/update_builder.h"
#include "ranks/collective.h"

// Turns what each rank has worked out for its own shards into results for the whole model.
namespace sparsesync {

// Every rank's sums.
std::vector<PartSum> gather_sums(std::vector<PartSum> mine, const Schema& schema, GroupCall& call);
PassSums gather_sums(PassSums mine, const Schema& schema, GroupCall& call);

// The digests of some tensors that the ranks hold between them, and kNoDigest for the others.
TensorDigests digest_together(const TensorMap& map, std::span<const std::size_t> tensors,
                              GroupCall& call);
// Those of all the expected tensors. It reads the source once, and copies it to any sink.
ModelDigests digest_together(Source& source, const ExpectedSchema& expected, Sink* sink,
                             GroupCall& call);

// Each rank encodes its share into its own sink, and all get the same table.
EncodeResult encode_together(Source& weights, EncodeOptions options, const BucketSink& sink,
                             GroupCall& call);

}  // namespace sparsesync
