#pragma once

#include <CLI/CLI.hpp>

#include "arguments.h"
#include "sparsesync/quantization.h"
#include "sparsesync/split.h"
#include "validators.h"

// The kinds of option that several verbs have.
namespace sparsesync::cli {

template <typename Value>
CLI::Option* add_path(CLI::App& verb, const char* name, Value& value, const char* help) {
  return verb.add_option(name, value, help)->transform(a_path())->type_name("PATH");
}

template <typename Value>
CLI::Option* add_number(CLI::App& verb, const char* name, Value& value, const char* help,
                        std::uint64_t least, std::uint64_t most = UINT64_MAX) {
  return verb.add_option(name, value, help)->transform(whole_number(least, most))->type_name("N");
}

template <typename Value>
CLI::Option* add_seconds(CLI::App& verb, const char* name, Value& value, const char* help) {
  return verb.add_option(name, value, help)
      ->check(CLI::Range(0.0, 1e9).description(""))
      ->type_name("SECONDS");
}

CLI::Option* add_choice(CLI::App& verb, const char* name, const std::vector<std::string>& choices,
                        const char* help, const std::function<void(const std::string&)>& take);
void add_store_options(CLI::App& verb, StoreArguments& arguments);
// The operand STORE, and its options.
void add_store(CLI::App& verb, StoreArguments& arguments);
void add_base(CLI::App& verb, StoreArguments& arguments);
void add_cache_dir(CLI::App& verb, StoreArguments& arguments);
void add_dtype(CLI::App& verb, std::optional<DType>& dtype, const char* help);
void add_profile(CLI::App& verb, Profile& profile);
void add_split(CLI::App& verb, Split& split);

void add_quantize(CLI::App& verb, std::optional<Quantization>& scheme,
                  std::vector<std::string>& skipped, const char* help);

}  // namespace sparsesync::cli
