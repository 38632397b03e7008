#pragma once

#include <map>

#include "command.h"
#include "options.h"

namespace sparsesync::cli {

// The command's verbs. Each has a file, with its own arguments and options.
class Verbs {
 public:
  template <typename Arguments>
  using Run = void (*)(const Arguments&, Console&);
  template <typename Arguments>
  using Added = std::pair<CLI::App&, Arguments&>;

  Verbs(CLI::App& command, FindOnHub find_on_hub)
      : command_(command), find_on_hub_(std::move(find_on_hub)) {}

  // With the common options. The caller adds the others, and binds them to the arguments.
  template <typename Arguments>
  Added<Arguments> add(const char* name, const char* purpose, Run<Arguments> run,
                       bool computes = true) {
    const auto arguments = std::make_shared<Arguments>();
    CLI::App& verb = add_common(name, purpose, *arguments, computes);
    arguments->find_on_hub = find_on_hub_;
    runs_[&verb] = [arguments, run] {
      if constexpr (std::derived_from<Arguments, StoreArguments>) {
        if (arguments->base) arguments->base = arguments->locate(*arguments->base);
      }
      Console console(arguments->json, arguments->timeout);
      run(*arguments, console);
    };
    return {verb, *arguments};
  }

  // The same, for a verb whose first argument is a STORE.
  template <typename Arguments>
  Added<Arguments> add_for_store(const char* name, const char* purpose, Run<Arguments> run,
                                 bool rebuilds = true) {
    const auto [verb, arguments] = add(name, purpose, run, rebuilds);
    add_store(verb, arguments);
    if (rebuilds) add_base(verb, arguments);
    return {verb, arguments};
  }

  void run_chosen() const { runs_.at(command_.get_subcommands().at(0))(); }

 private:
  CLI::App& add_common(const char* name, const char* purpose, CommonArguments& arguments,
                       bool computes);

  CLI::App& command_;
  FindOnHub find_on_hub_;
  std::map<const CLI::App*, std::function<void()>> runs_;
};

void add_analyze(Verbs& verbs, LoadRenderer load_renderer);
void add_diff(Verbs& verbs);
void add_apply(Verbs& verbs);
void add_digest(Verbs& verbs);
void add_inspect(Verbs& verbs);
void add_publish(Verbs& verbs);
void add_pull(Verbs& verbs);
void add_follow(Verbs& verbs);
void add_log(Verbs& verbs);
void add_status(Verbs& verbs);
void add_compare(Verbs& verbs);
void add_verify(Verbs& verbs);
void add_anchor(Verbs& verbs);
void add_compact(Verbs& verbs);
void add_gc(Verbs& verbs);
void add_serve(Verbs& verbs);

}  // namespace sparsesync::cli
