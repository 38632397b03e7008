#include "model/config.h"

#include <regex>

#include "base/fail.h"
#include "base/raw.h"

namespace sparsesync {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";

// Around Infinity or NaN, they make a string that no config has.
constexpr std::string_view kOpening = R"("\u0000<)";
constexpr std::string_view kClosing = R"(>\u0000")";

Json parse_config(Bytes config) {
  const std::string text = decode_text_file(config, kConfigName);
  std::string strict;
  bool is_in_string = false;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view piece = rest.substr(0, is_in_string && rest[0] == '\\' ? 2 : 1);
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (!is_in_string && rest.starts_with(word)) piece = word;
    }
    strict +=
        piece.size() > 2 ? fmt::format("{}{}{}", kOpening, piece, kClosing) : std::string(piece);
    is_in_string = is_in_string != (piece == "\"");
    rest.remove_prefix(piece.size());
  }
  return parse_json_object(strict, kConfigName);
}

Buffer dump_config(const Json& config) {
  std::string text = config.dump(2) + "\n";
  for (const std::string_view mark : {kOpening, kClosing}) {
    for (std::size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at))
      text.erase(at, mark.size());
  }
  return {text.begin(), text.end()};
}

Json member_of(Bytes config, const char* key) {
  Json member;
  catch_damage([&] { member = parse_config(config).value(key, Json()); });
  return member;
}

}  // namespace

Json quantization_config_in(Bytes config) {
  return member_of(config, kQuantizationKey);
}

bool denies_ties(Bytes config) {
  return member_of(config, "tie_word_embeddings") == false;
}

void set_quantization_config(Buffer& config, const Json& wanted) {
  Json parsed = parse_config(config);
  if (std::exchange(parsed[kQuantizationKey], wanted) == wanted) return;
  if (wanted.is_null()) parsed.erase(kQuantizationKey);
  config = dump_config(parsed);
}

void set_config_dtype(Buffer& config, DType dtype) {
  static const std::regex kEntry(
      R"re(("(?:torch_)?dtype"\s{0,80}:\s{0,80}")(?:b?float16|float32|float64)")re");
  const char* name = dtype == DType::kBF16  ? "bfloat16"
                     : dtype == DType::kF16 ? "float16"
                                            : "float32";
  const std::string text = decode_text_file(config, kConfigName);
  const std::string edited = std::regex_replace(text, kEntry, fmt::format("$1{}\"", name));
  if (edited != text) config.assign(edited.begin(), edited.end());
}

}  // namespace sparsesync
