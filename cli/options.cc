#include "options.h"
#include "base/bounds.h"
#include "base/fail.h"
#include "base/number.h"
#include "model/quantization_plan.h"

#include <fmt/ranges.h>

#include <map>

namespace sparsesync::cli {

CLI::Option* add_choice(CLI::App& verb, const char* name, const std::vector<std::string>& choices,
                        const char* help, const std::function<void(const std::string&)>& take) {
  return verb.add_option_function(name, take, help)
      ->check(CLI::IsMember(choices).description(""))
      ->type_name(fmt::format("{}", fmt::join(choices, "|")));
}

void add_store_options(CLI::App& verb, StoreArguments& arguments) {
  verb.add_option("--store-option", arguments.store_options,
                  "Such as token_file=PATH or endpoint=URL. Keep secrets in the environment")
      ->allow_extra_args(false)
      ->check(name_and_value())
      ->type_name("NAME=VALUE");
}

void add_store(CLI::App& verb, StoreArguments& arguments) {
  add_path(verb, "STORE", arguments.store, "The stream's folder, or its URL")->required();
  add_store_options(verb, arguments);
}

void add_base(CLI::App& verb, StoreArguments& arguments) {
  add_path(verb, "--base", arguments.base, "The checkpoint that is the stream's version 0");
}

void add_cache_dir(CLI::App& verb, StoreArguments& arguments) {
  add_path(verb, "--cache-dir", arguments.cache_dir,
           "Where temporary files of the model's size go (default: TMPDIR)");
}

void add_dtype(CLI::App& verb, std::optional<DType>& dtype, const char* help) {
  const std::map<std::string, std::string> spellings = {
      {"bf16", "BF16"}, {"bfloat16", "BF16"}, {"f16", "F16"}, {"fp16", "F16"}, {"float16", "F16"}};
  add_choice(verb, "--dtype", {"BF16", "F16"}, help, [&](const std::string& name) {
    dtype = parse_dtype(name);
  })->transform(CLI::Transformer(spellings, CLI::ignore_case).description(""));
}

void add_split(CLI::App& verb, Split& split) {
  const auto take = [&split](const std::string& text) {
    const std::size_t equals = text.rfind('=');
    std::vector<int> ways;
    for (const std::string& word : CLI::detail::split(text.substr(equals + 1), ',')) {
      const std::uint64_t number = parse_number(word).value_or(0);
      if (number < 1 || number > limits::kSplitWays) {
        throw CLI::ValidationError(fmt::format("{} is not a number of ways from 1 to {}",
                                               quote(word), limits::kSplitWays));
      }
      ways.push_back(static_cast<int>(number));
    }
    SplitRule& rule = split.rules.emplace_back(
        SplitRule{equals == std::string::npos ? "*" : text.substr(0, equals), ways});
    if (ways.size() == 1 && !text.ends_with(',')) rule.ways = ways[0];
  };
  verb.add_option("--split",
                  "Cut tensors for workers that split them N ways. PATTERN=N,N gives the ways for "
                  "each dimension of the tensors that it matches, and may be repeated")
      ->type_name("[PATTERN=]N")
      ->take_all()
      ->each(take);
}

void add_profile(CLI::App& verb, Profile& profile) {
  add_choice(verb, "--profile", {"smallest", "sliceable"},
             "sliceable is larger, and decodes without a tensor's other values (default: smallest)",
             [&](const std::string& name) {
               profile = name == "sliceable" ? Profile::kSliceable : Profile::kSmallest;
             });
}

void add_quantize(CLI::App& verb, std::optional<Quantization>& scheme,
                  std::vector<std::string>& skipped, const char* help) {
  const std::string with_names = fmt::format("{}: {}", help, fmt::join(quantization_names(), ", "));
  CLI::Option* quantize =
      add_choice(verb, "--quantize", quantization_names(), with_names.c_str(),
                 [&](const std::string& name) { scheme = parse_quantization(name); });
  quantize->type_name("SCHEME");
  verb.add_option("--quantize-skip", skipped,
                  "Do not quantize the tensors that it matches. It may be repeated")
      ->allow_extra_args(false)
      ->needs(quantize)
      ->type_name("PATTERN");
}

}  // namespace sparsesync::cli
