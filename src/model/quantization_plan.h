#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/quantized_source.h"
#include "base/json.h"
#include "sparsesync/quantization.h"

namespace sparsesync {

std::string_view quantization_name(Quantization scheme);
std::optional<Quantization> parse_quantization(std::string_view name);
std::vector<std::string> quantization_names();

// Which tensors are quantized and how, under the names that the engines load.
class QuantizationPlan {
 public:
  // The linear layers, but for those that a shell pattern skips.
  QuantizationPlan(Quantization scheme, std::vector<std::string> skipped);
  // The tensors that a checkpoint has in one of the schemes. `config` is its quantization_config,
  // or null. Absent if there are none.
  static std::optional<QuantizationPlan> of_checkpoint(const Schema& schema, Json config);

  [[nodiscard]] Quantization scheme() const { return scheme_; }
  // Absent for a tensor that stays as it is, as one does that has been quantized already.
  std::optional<QuantizedTensor> operator()(const ShardInfo& tensor) const;
  [[nodiscard]] Schema quantized(const Schema& schema) const;
  // Throws std::invalid_argument if a pattern applies to nothing, or nothing has been quantized.
  void require_effect(const Schema& quantized) const;

  // Both describe weights that have been quantized. The advice is empty if there is none.
  [[nodiscard]] Json config_for(const Schema& quantized) const;
  [[nodiscard]] std::vector<std::string> advice_on(const Schema& quantized) const;

 private:
  Quantization scheme_;
  std::vector<std::string> skipped_;
  std::map<std::string, QuantizedTensor> listed_;  // A checkpoint's. Otherwise names decide.
  Json config_;
};

}  // namespace sparsesync
