#include "model/quantization_plan.h"

#include <fnmatch.h>
#include <algorithm>
#include <array>
#include <set>

#include "base/fail.h"
#include "base/raw.h"
#include "model/names.h"
#include "model/roles.h"

namespace sparsesync {
namespace {

using kernels::ScaleRule;
using kernels::ScaleType;

constexpr std::array<std::string_view, 4> kSchemeNames = {"fp8-block", "fp8-block-ue8m0",
                                                          "fp8-channel", "mxfp8"};
constexpr std::int64_t kBlockSide = 128;
constexpr std::int64_t kMicroscalingCells = 32;
// The kernels count the cells of a band of rows in 32 bits.
constexpr std::int64_t kLongestSide = std::int64_t{1} << 23;

bool is_blocked(Quantization scheme) {
  return scheme == Quantization::kFp8Block || scheme == Quantization::kFp8BlockUe8m0;
}

bool is_float(DType dtype) {
  return can_cast(dtype, DType::kBF16, Casting::kFromAnyFloat);
}

bool is_weight_matrix(std::string_view name, const Shape& shape) {
  return name.ends_with(".weight") && shape.size() == 2 && volume(shape) != 0 &&
         std::max(shape[0], shape[1]) <= kLongestSide;
}

bool matches(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// A loader would take the codes of anything else for its values, so a doubtful name counts as none.
bool is_linear_layer(const TensorSpec& tensor) {
  const std::string module = "." + std::string(module_of(tensor.name));
  const auto ends = [&](auto... words) { return (module.ends_with(words) || ...); };
  // GPT-2's layers are transposed.
  if (ends(".c_attn", ".q_attn", ".c_fc", ".c_proj")) return false;
  const TensorRole role = role_of(tensor);
  switch (role.kind) {
    case LayerKind::kAttention:
    case LayerKind::kMlp:
    case LayerKind::kExpert:
    case LayerKind::kSharedExpert:
      return true;
    case LayerKind::kOther:
      return role.layer || ends("_proj");
    default:
      return false;
  }
}

QuantizedTensor quantized_as(Quantization scheme, const Shape& shape, std::string scales,
                             DType dtype) {
  const ScaleType type = dtype == DType::kF32    ? ScaleType::kF32
                         : dtype == DType::kBF16 ? ScaleType::kBF16
                                                 : ScaleType::kExponent;
  Quantizing how{
      {scheme == Quantization::kFp8Block ? ScaleRule::kBlock : ScaleRule::kBlockPowerOfTwo, type},
      {kBlockSide, kBlockSide}};
  if (scheme == Quantization::kFp8Channel) how = {{ScaleRule::kChannel, type}, {1, shape[1]}};
  if (scheme == Quantization::kMxfp8)
    how = {{ScaleRule::kMicroscaling, type}, {1, kMicroscalingCells}};
  Shape grid = how.touched_by(whole_box(shape)).extent;
  return {std::move(how), {std::move(scales), dtype, std::move(grid)}};
}

// The scheme that gives a matrix these scales. A small one fits several, of which a name tells.
std::optional<Quantization> scheme_with(const TensorSpec& scales, const Shape& shape,
                                        bool has_powers) {
  const bool is_exponent = scales.dtype == DType::kU8 || scales.dtype == DType::kF8E8M0;
  if (!is_exponent && scales.dtype != DType::kF32 && scales.dtype != DType::kBF16)
    return std::nullopt;
  const Quantization blocks =
      is_exponent || has_powers ? Quantization::kFp8BlockUe8m0 : Quantization::kFp8Block;
  std::array schemes = {is_exponent ? Quantization::kMxfp8 : Quantization::kFp8Channel, blocks};
  if (!is_exponent && scales.name.ends_with("_inv")) std::swap(schemes[0], schemes[1]);
  for (const Quantization scheme : schemes) {
    if (quantized_as(scheme, shape, scales.name, scales.dtype).scales == scales) return scheme;
  }
  return std::nullopt;
}

Json compressed_tensors_config(Quantization scheme, const std::set<std::string>& ignored) {
  Json weights = {{"num_bits", 8},
                  {"type", "float"},
                  {"symmetric", true},
                  {"dynamic", false},
                  {"strategy", "channel"}};
  const bool is_microscaling = scheme == Quantization::kMxfp8;
  if (is_microscaling)
    weights.update({{"strategy", "group"},
                    {"group_size", kMicroscalingCells},
                    {"scale_dtype", "torch.uint8"}});
  Json activations = weights;
  activations.update({{"dynamic", true}, {"strategy", is_microscaling ? "group" : "token"}});
  const char* format = is_microscaling ? "mxfp8-quantized" : "float-quantized";
  const Json group = {{"targets", Json::array({"Linear"})},
                      {"format", format},
                      {"weights", weights},
                      {"input_activations", activations}};
  return {{"quant_method", "compressed-tensors"},
          {"format", format},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", ignored}};
}

}  // namespace

std::string_view quantization_name(Quantization scheme) {
  const auto code = static_cast<std::size_t>(scheme);
  if (code >= kSchemeNames.size()) fail<std::invalid_argument>("{} is not a Quantization", code);
  return kSchemeNames[code];
}

std::optional<Quantization> parse_quantization(std::string_view name) {
  const auto* found = std::ranges::find(kSchemeNames, name);
  if (found == kSchemeNames.end()) return std::nullopt;
  return static_cast<Quantization>(found - kSchemeNames.begin());
}

std::vector<std::string> quantization_names() {
  return {kSchemeNames.begin(), kSchemeNames.end()};
}

QuantizationPlan::QuantizationPlan(Quantization scheme, std::vector<std::string> skipped)
    : scheme_(scheme), skipped_(std::move(skipped)) {}

std::optional<QuantizationPlan> QuantizationPlan::of_checkpoint(const Schema& schema, Json config) {
  const bool has_powers = config.is_object() && config.value("scale_fmt", Json()) == "ue8m0";
  std::optional<QuantizationPlan> plan;
  for (const TensorSpec& tensor : schema.tensors()) {
    if (tensor.dtype != DType::kF8E4M3 || !is_weight_matrix(tensor.name, tensor.shape)) continue;
    for (const char* ending : {".weight_scale_inv", ".weight_scale", ".scale"}) {
      const std::optional<std::size_t> found =
          schema.find(std::string(module_of(tensor.name)) + ending);
      if (!found) continue;
      const TensorSpec& scales = schema[*found];
      const std::optional<Quantization> scheme = scheme_with(scales, tensor.shape, has_powers);
      if (!scheme) continue;
      if (!plan) plan.emplace(*scheme, std::vector<std::string>());
      plan->listed_.emplace(tensor.name,
                            quantized_as(*scheme, tensor.shape, scales.name, scales.dtype));
    }
  }
  if (plan) plan->config_ = std::move(config);
  return plan;
}

std::optional<QuantizedTensor> QuantizationPlan::operator()(const ShardInfo& tensor) const {
  if (!is_float(tensor.dtype) || !is_weight_matrix(tensor.name, tensor.shape)) return std::nullopt;
  const std::string name = checkpoint_name(tensor.name);
  if (!listed_.empty()) {
    const auto found = listed_.find(name);
    if (found == listed_.end()) return std::nullopt;
    const TensorSpec& scales = found->second.scales;
    // A full version may change its shape.
    QuantizedTensor sent = found->second;
    if (sent.how.format.rule == ScaleRule::kChannel) sent.how.block[1] = tensor.shape[1];
    sent.scales = {scales.name, scales.dtype, sent.how.touched_by(whole_box(tensor.shape)).extent};
    return sent;
  }
  const bool is_microscaling = scheme_ == Quantization::kMxfp8;
  if (!is_linear_layer({name, tensor.dtype, tensor.shape}) ||
      (is_microscaling && tensor.shape[1] % kMicroscalingCells != 0) ||
      std::ranges::any_of(skipped_,
                          [&](const std::string& pattern) { return matches(pattern, name); })) {
    return std::nullopt;
  }
  return quantized_as(scheme_, tensor.shape, name + (is_blocked(scheme_) ? "_scale_inv" : "_scale"),
                      is_microscaling ? DType::kU8 : DType::kF32);
}

Schema QuantizationPlan::quantized(const Schema& schema) const {
  std::vector<ShardInfo> tensors = schema.whole_shards();
  for (std::size_t i = 0; i < schema.size(); ++i) {
    const std::optional<QuantizedTensor> sent = (*this)(tensors[i]);
    if (!sent) continue;
    tensors[i].dtype = DType::kF8E4M3;
    tensors.push_back({sent->scales.name, sent->scales.dtype, sent->scales.shape});
  }
  return Schema::of(tensors);
}

void QuantizationPlan::require_effect(const Schema& quantized) const {
  for (const std::string& pattern : skipped_) {
    const auto is_match = [&](const TensorSpec& tensor) { return matches(pattern, tensor.name); };
    if (std::ranges::any_of(quantized.tensors(), is_match)) continue;
    fail<std::invalid_argument>(
        "no tensor's name matches the pattern {} that quantizing is to skip. It must match a whole "
        "name, as '*.down_proj.weight' does",
        quote(pattern));
  }
  if (of_checkpoint(quantized, Json())) return;
  fail<std::invalid_argument>(
      "{} finds nothing to quantize. It takes float matrices that are named like a Hugging Face "
      "model's linear layers, such as 'layers.0.mlp.up_proj.weight'{}",
      quantization_name(scheme_),
      scheme_ == Quantization::kMxfp8 ? ", with a multiple of 32 columns" : "");
}

// Loaders take every linear layer to be quantized that the config does not exclude.
Json QuantizationPlan::config_for(const Schema& quantized) const {
  if (!config_.is_null()) return config_;
  std::set<std::string> ignored = {"lm_head"};
  for (const TensorSpec& tensor : quantized.tensors()) {
    const bool is_weight = tensor.name.ends_with(".weight")
                               ? tensor.shape.size() == 2
                               : role_of(tensor).experts && tensor.shape.size() == 3;
    if (is_weight && is_float(tensor.dtype)) ignored.emplace(module_of(tensor.name));
  }
  if (!is_blocked(scheme_)) return compressed_tensors_config(scheme_, ignored);
  Json config = {{"quant_method", "fp8"},          {"fmt", "e4m3"},
                 {"activation_scheme", "dynamic"}, {"weight_block_size", {kBlockSide, kBlockSide}},
                 {"ignored_layers", ignored},      {"modules_to_not_convert", ignored}};
  if (scheme_ == Quantization::kFp8BlockUe8m0) config["scale_fmt"] = "ue8m0";
  return config;
}

std::vector<std::string> QuantizationPlan::advice_on(const Schema& quantized) const {
  std::vector<std::string> ragged;
  std::vector<std::string> fused;
  for (const TensorSpec& tensor : quantized.tensors()) {
    const auto is_ragged = [](std::int64_t size) {
      return size > kBlockSide && size % kBlockSide != 0;
    };
    if (tensor.dtype == DType::kF8E4M3 && is_blocked(scheme_) &&
        std::ranges::any_of(tensor.shape, is_ragged))
      ragged.push_back(tensor.name);
    if (is_float(tensor.dtype) && tensor.shape.size() == 3 && role_of(tensor).experts)
      fused.push_back(tensor.name);
  }
  std::vector<std::string> advice;
  if (!listed_.empty()) return advice;
  if (!ragged.empty()) {
    advice.push_back(fmt::format(
        "the sides of {} are not multiples of 128. vLLM refuses such blocks in a fused layer, and "
        "transformers cannot dequantize them. 'fp8-channel' suits any shape.",
        quote_some(ragged)));
  }
  if (!fused.empty()) {
    advice.push_back(fmt::format(
        "{} are not quantized, since each holds many experts in one tensor.", quote_some(fused)));
  }
  return advice;
}

}  // namespace sparsesync
