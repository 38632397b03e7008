#pragma once

#include "delta/encoder.h"
#include "delta/update_builder.h"
#include "ranks/collective.h"

// Turns what each rank has worked out for its own shards into results for the whole model. Each
// tensor is added up by one rank, so that none receives the sums of all.
namespace sparsesync {

// The digests of the tensors that the ranks follow, as their weights are now.
TensorDigests digest_together(const LiveWeights& live, GroupCall& call);
// Those of one pass of an update.
PassDigests add_up_together(PassSums mine, const UpdateBuilder& builder, GroupCall& call);

// The digests of some tensors that the ranks hold between them, and kNoDigest for the others. They
// are read in pieces that cross none of `cuts`, which may be null.
TensorDigests digest_together(const TensorMap& map, std::span<const std::size_t> tensors,
                              const Cuts* cuts, GroupCall& call);
// The digests of all the tensors, from each rank's sums.
TensorDigests add_up_together(std::vector<PartSum> mine, const Schema& schema, GroupCall& call);
// The sum of each block of the cuts.
CutSums sum_blocks_together(const TensorMap& map, std::shared_ptr<const Cuts> cuts,
                            GroupCall& call);
// Those of all the expected tensors. It reads the source once, and copies it to any sink.
ModelDigests digest_together(Source& source, const ExpectedSchema& expected, Sink* sink,
                             GroupCall& call);

// Each rank encodes its share into its own sink, and all get the same table.
EncodeResult encode_together(Source& weights, EncodeOptions options, const BucketSink& sink,
                             GroupCall& call);

}  // namespace sparsesync
