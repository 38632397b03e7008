#pragma once

#include <memory>
#include <optional>
#include <set>

#include "checkpoint/checkpoint.h"
#include "delta/digested_weights.h"
#include "model/fitted_source.h"
#include "model/quantization_plan.h"
#include "publish/advice.h"
#include "ranks/kept_share.h"
#include "ranks/shard_assignment.h"
#include "sparsesync/publisher.h"

namespace sparsesync {

// The dtype that floats are cast to.
std::optional<DType> dtype_for(const PublisherOptions& options);
Casting casting_for(const PublisherOptions& options);

// The caller's weights as they are to be encoded, for one call.
struct FittedWeights {
  Source* source = nullptr;
  std::shared_ptr<const Schema> schema;  // That they are fitted to.
  std::unique_ptr<KeptShare> share;
  std::unique_ptr<FittedSource> fitted;
  std::unique_ptr<QuantizedSource> quantized;
  // Both are the same on every rank.
  bool needs_full_version = false;
  bool keeps_dtypes = false;  // In that version, whatever those of the base are.

  [[nodiscard]] bool is_quantized() const { return quantized && quantized->is_used(); }
};

enum class Occasion : std::uint8_t { kAfterBase, kDelta, kFull };

inline Additions additions_on(Occasion occasion) {
  return occasion == Occasion::kAfterBase ? Additions::kAccepted : Additions::kRefused;
}

// Brings a trainer's weights to the tensors of the stream: it shares out those of an iterator among
// the ranks, fits them to the base, and quantizes them. The encoder then casts what is left.
class Fitter {
 public:
  // Opens the base, and throws if the options do not go with it. `stream` is the schema of a stream
  // that is being resumed, or null. The options and the advice must outlive this.
  Fitter(const PublisherOptions& options, const Schema* stream, Advice& advice);

  // Both are null without a base. The schema is that of version 0.
  [[nodiscard]] const std::shared_ptr<Checkpoint>& base() const { return base_; }
  [[nodiscard]] const Schema* base_schema() const {
    return base_schema_ ? &*base_schema_ : nullptr;
  }
  [[nodiscard]] const std::optional<QuantizationPlan>& plan() const { return plan_; }

  FittedWeights fit_base(CallContext& context);
  // `stream` is null while there is none.
  FittedWeights fit(Source& passed, std::shared_ptr<const Schema> stream, Occasion occasion,
                    GroupCall& call);
  // Throws MismatchError where publishing whole weights would. It reads next to nothing.
  void require_fit(Source& given, const Schema& stream, Occasion occasion,
                   const MismatchWording& wording, CallContext& context);
  // Comes after the weights have been read, and throws if they must not be published.
  void confirm(const FittedWeights& weights, const DigestedWeights& read,
               const std::function<TensorDigests()>& tip_digests, GroupCall& call);

 private:
  void open_base(const fs::path& path, const Schema* stream);
  void decide_on_full_version(const Source& given, FittedWeights& weights, GroupCall& call);
  void quantize(FittedWeights& weights, Coverage coverage, CallContext& context) const;

  const PublisherOptions& options_;
  Advice& advice_;
  bool is_resumed_;
  bool may_be_tied_ = true;
  bool has_named_rounded_ = false;
  std::shared_ptr<Checkpoint> base_;
  std::optional<Schema> base_schema_;
  std::optional<QuantizationPlan> plan_;
  std::shared_ptr<const ShardAssignment> given_;  // Of the weights as they came, in a group.
  // Of the last weights that were read.
  std::optional<std::set<std::string>> kept_;
  bool was_renamed_ = false;
  std::optional<Schema> vetted_;  // What the plan was last checked against.
};

}  // namespace sparsesync
