#pragma once

#include <CLI/CLI.hpp>

#include "wrap.h"

namespace sparsesync::cli {

// CLI11's help without its notation: the usage line says what is required, and a description the
// default.
class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() { label("SUBCOMMAND", "VERB"); }

  std::string make_option_opts(const CLI::Option* option) const override {
    const bool names_value = option->get_type_size() != 0 && !option->get_positional();
    return names_value ? " " + option->get_type_name() : "";
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    const bool is_required = option->get_required() && !option->get_positional();
    return wrap(option->get_description() + (is_required ? " (required)" : ""),
                kLineWidth - get_column_width());
  }
};

}  // namespace sparsesync::cli
