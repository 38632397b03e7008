#include "publish/fitter.h"

#include "base/fail.h"
#include "base/folder.h"
#include "model/casts.h"
#include "model/config.h"
#include "model/model_facts.h"
#include "ranks/peaks.h"
#include "ranks/totals.h"

namespace sparsesync {
namespace {

// An earlier publisher may have trained what this one takes from the base.
void require_unchanged(const std::set<std::string>& kept, const Schema& stream,
                       const TensorDigests& digests, const DigestedWeights& read) {
  std::vector<std::string> changed;
  for (const std::string& name : kept) {
    const std::size_t tensor = stream.find(name).value();
    const std::size_t now = read.schema().find(name).value();
    if (are_alike(stream[tensor], read.schema()[now]) && digests.at(tensor) != read.digests()[now])
      changed.push_back(name);
  }
  if (changed.empty()) return;
  fail<MismatchError>(
      "the weights lack {}, which the stream has with other values than the base. Publish those "
      "too.",
      quote_some(changed));
}

}  // namespace

std::optional<DType> dtype_for(const PublisherOptions& options) {
  return options.quantize ? options.dtype.value_or(DType::kBF16) : options.dtype;
}

Casting casting_for(const PublisherOptions& options) {
  if (dtype_for(options)) return Casting::kFromAnyFloat;
  return options.base ? Casting::kFromF32 : Casting::kNone;
}

Fitter::Fitter(const PublisherOptions& options, const Schema* stream, Advice& advice)
    : options_(options), advice_(advice), is_resumed_(stream != nullptr) {
  if (options.quantize) plan_.emplace(*options.quantize, options.quantize_skip);
  if (options.base) open_base(*options.base, stream);
}

void Fitter::open_base(const fs::path& path, const Schema* stream) {
  base_ = std::make_shared<Checkpoint>(path);
  if (stream != nullptr) choose_names(*base_, *stream);
  Schema schema = Schema::of(base_->shards());
  const std::optional<DType> dtype = dtype_for(options_);
  if (!honours_dtype(schema, dtype))
    schema = cast_schema(schema.whole_shards(), choose_dtypes(dtype));
  if (QuantizationPlan::of_checkpoint(schema, Json())) {
    plan_ = QuantizationPlan::of_checkpoint(schema, quantization_config_in(read_config(*base_)));
    if (options_.quantize &&
        (options_.quantize != plan_.value().scheme() || !options_.quantize_skip.empty())) {
      fail<MismatchError>(
          "the base is quantized already, as {}, and that decides what is quantized and how. Leave "
          "out quantize.",
          quantization_name(plan_.value().scheme()));
    }
  } else if (plan_) {
    if (!options_.upload_base) {
      fail<std::invalid_argument>(
          "version 0 is the base once it is quantized, which the workers do not have. Upload it, "
          "or give a base that is quantized");
    }
    schema = plan_->quantized(schema);
    plan_->require_effect(schema);
  }
  base_schema_ = std::move(schema);
  may_be_tied_ = !denies_ties(read_config(*base_));
}

void Fitter::quantize(FittedWeights& weights, Coverage coverage, CallContext& context) const {
  if (!plan_) return;
  weights.quantized =
      std::make_unique<QuantizedSource>(*weights.source, std::cref(*plan_), coverage, context);
  weights.source = weights.quantized.get();
}

FittedWeights Fitter::fit_base(CallContext& context) {
  FittedWeights weights{base_.get()};
  quantize(weights, Coverage::kWhole, context);
  return weights;
}

// A 16-bit model that from_pretrained gave some FP32 tensors computes with those, so they are no
// masters, and a worker must get all their bits.
void Fitter::decide_on_full_version(const Source& given, FittedWeights& weights, GroupCall& call) {
  const bool is_sent_as_it_is =
      facts_of(given) != nullptr && !given.is_one_pass() && !dtype_for(options_) && !plan_;
  const std::vector<std::string> rounded =
      is_sent_as_it_is && !has_named_rounded_
          ? find_rounded(*weights.source, *weights.schema, *facts_of(given))
          : std::vector<std::string>();
  // A stream that is resumed keeps its dtypes, and a link that cannot take the base is spared it.
  const bool may_widen = !is_resumed_ && options_.upload_base;
  if (!rounded.empty()) {
    advice_.add(
        fmt::format("{}: FP32 in the model and 16 bits in the base. {}", quote_some(rounded),
                    may_widen ? "This version is therefore sent in full, with them in FP32."
                              : "The workers get them rounded. To send them exactly, start a "
                                "stream with the model's own save_pretrained as its base."));
    has_named_rounded_ = !may_widen;
  }
  const bool adds = weights.fitted && weights.fitted->fit().needs_full_version;
  for (const Buffer& wants : call.ranks.gather({adds, may_widen && !rounded.empty()})) {
    weights.keeps_dtypes = weights.keeps_dtypes || wants.at(1) != 0;
    weights.needs_full_version =
        weights.needs_full_version || wants.at(0) != 0 || weights.keeps_dtypes;
  }
}

FittedWeights Fitter::fit(Source& passed, std::shared_ptr<const Schema> stream, Occasion occasion,
                          GroupCall& call) {
  FittedWeights weights{&passed, std::move(stream)};
  if (passed.is_one_pass() && !call.ranks.is_alone() && !options_.tracker) {
    weights.share = std::make_unique<KeptShare>(passed, options_.snapshot_dir, call);
    weights.source = weights.share.get();
  }
  Source& given = *weights.source;
  // A full version is the weights as they are, unless they have been fitted so far.
  const bool was_fitted = was_renamed_ || (kept_ && !kept_->empty());
  if (base_ && weights.schema && (occasion != Occasion::kFull || was_fitted)) {
    if (occasion == Occasion::kAfterBase && facts_of(given) != nullptr) {
      const Schema own = Schema::of(given.shards());
      require_as_saved(given, own.names(own.all()),
                       "Leave out the base, or publish saved checkpoints.");
    }
    if (!call.ranks.is_alone()) given_ = assign_shards(given, given_, call);
    const FitOptions options{
        .schema = *weights.schema,
        .base = *base_,
        .additions = additions_on(occasion),
        .may_be_tied = may_be_tied_,
        .accepts_other_floats = facts_of(given) != nullptr && !dtype_for(options_),
        .keepable = kept_ ? &*kept_ : nullptr,
        .is_full = occasion == Occasion::kFull,
        .tensors = given_ ? &given_->tensors : nullptr,
        .rank = static_cast<std::size_t>(call.ranks.rank()),
        .ranks = static_cast<std::size_t>(call.ranks.size())};
    weights.fitted = std::make_unique<FittedSource>(given, options, call);
    weights.source = &weights.fitted->source();
  }
  if (base_ && weights.schema) decide_on_full_version(given, weights, call);
  quantize(weights, call.ranks.coverage(), call);
  if (!weights.quantized) return weights;
  if (weights.is_quantized() && options_.tracker) {
    fail<UnsupportedError>(
        "a tracker cannot serve weights that are quantized here, since one change can move the "
        "scale of "
        "a whole block. Leave it out: the snapshot is in FP8.");
  }
  merge_peaks_together(*weights.quantized, call);
  return weights;
}

void Fitter::require_fit(Source& given, const Schema& stream, Occasion occasion,
                         const MismatchWording& wording, CallContext& context) {
  choose_names(given, stream);
  std::optional<FittedSource> fitted;
  if (base_) fitted.emplace(given, fitting_to(*base_, stream, additions_on(occasion)), context);
  if (fitted && fitted->fit().needs_full_version) return;
  const std::vector<ShardInfo>& shards = (fitted ? fitted->source() : given).shards();
  match_shards(plan_ ? plan_->quantized(Schema::of(shards)).whole_shards() : shards,
               {&stream, casting_for(options_)})
      .differences.require_none(wording);
}

void Fitter::confirm(const FittedWeights& weights, const DigestedWeights& read,
                     const std::function<TensorDigests()>& tip_digests, GroupCall& call) {
  if (options_.quantize && vetted_ != read.schema()) {
    plan_.value().require_effect(read.schema());
    advice_.add_all(plan_.value().advice_on(read.schema()));
    vetted_ = read.schema();
  }
  const Fit fit = weights.fitted ? weights.fitted->fit() : Fit();
  if (const Schema copies = weights.fitted ? weights.fitted->copies() : Schema();
      copies.size() != 0) {
    weights.fitted->require_true_copies(
        add_up_together(weights.fitted->sums_of_copies(), copies, call), read.schema(),
        read.digests());
  }
  if (is_resumed_ && !kept_ && !fit.kept.empty())
    require_unchanged(fit.kept, *weights.schema, tip_digests(), read);
  advice_.add_all(fit.advice("the base", "the weights"));
  kept_ = fit.from_base();
  was_renamed_ = fit.is_renamed;
}

}  // namespace sparsesync
