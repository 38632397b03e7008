#include "model/config.h"

#include <regex>

#include "base/fail.h"
#include "base/raw.h"

namespace sparsesync {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";

// Absent unless the text has the key.
std::optional<Json> parse_if_quantized(const std::string& text) {
  if (text.find(kQuantizationKey) == std::string::npos) return std::nullopt;
  return parse_json_object(text, kConfigName);
}

void set_text(Buffer& config, const std::string& text) {
  config.assign(text.begin(), text.end());
}

}  // namespace

Json quantization_config_in(Bytes config) {
  const std::optional<Json> parsed = parse_if_quantized(decode_text_file(config, kConfigName));
  return parsed ? parsed->value(kQuantizationKey, Json()) : Json();
}

void set_quantization_config(Buffer& config, const Json& wanted) {
  std::string text = decode_text_file(config, kConfigName);
  if (std::optional<Json> parsed = parse_if_quantized(text)) {
    if (std::exchange((*parsed)[kQuantizationKey], wanted) != wanted)
      set_text(config, parsed->dump(2) + "\n");
    return;
  }
  const std::size_t end = text.rfind('}');
  const std::size_t last = text.find_last_not_of(" \t\r\n", end - 1);
  if (end == std::string::npos || last >= end) {
    fail<CorruptError>(
        "{} is not a JSON object, so it cannot say how the weights are quantized. Correct it.",
        kConfigName);
  }
  // The member, indented, with the closing brace.
  const std::string member = Json{{kQuantizationKey, wanted}}.dump(2).substr(1);
  set_text(config, text.substr(0, last + 1) + (text[last] == '{' ? "" : ",") + member + "\n");
}

void set_config_dtype(Buffer& config, DType dtype) {
  static const std::regex kEntry(
      R"re(("(?:torch_)?dtype"\s{0,80}:\s{0,80}")(?:b?float16|float32|float64)")re");
  const char* name = dtype == DType::kBF16  ? "bfloat16"
                     : dtype == DType::kF16 ? "float16"
                                            : "float32";
  const std::string text = decode_text_file(config, kConfigName);
  const std::string edited = std::regex_replace(text, kEntry, fmt::format("$1{}\"", name));
  if (edited != text) set_text(config, edited);
}

}  // namespace sparsesync
