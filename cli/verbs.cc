#include "verbs.h"

#include "base/bounds.h"

namespace sparsesync::cli {

CLI::App& Verbs::add_common(const char* name, const char* purpose, CommonArguments& arguments,
                            bool computes) {
  constexpr const char* kCommon = "Common options";
  CLI::App& verb = *command_.add_subcommand(name, purpose);
  verb.group("Verbs")->footer("");
  verb.add_flag("--json", arguments.json, "Print one JSON object for each result")->group(kCommon);
  add_seconds(verb, "--timeout", arguments.timeout, "Give up on a step after this long")
      ->group(kCommon);
  if (computes) {
    add_number(verb, "--threads", arguments.threads,
               "Threads to compute with (default: a share of the cores)", 1, limits::kThreads)
        ->group(kCommon);
  }
  return verb;
}

}  // namespace sparsesync::cli
