#include "command.h"

#include <algorithm>

#include "base/fail.h"
#include "base/secrets.h"
#include "help.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsage = 2;

void require_verb(const CLI::App& command, const std::string& word) {
  std::string names;
  for (const CLI::App* verb : command.get_subcommands({})) {
    if (verb->get_name() == word) return;
    names += (names.empty() ? "" : ", ") + verb->get_name();
  }
  fail<std::invalid_argument>("{} is not a verb. Use one of: {}", quote(word), names);
}

int parse_and_run(std::vector<std::string> words, const Extensions& extensions) {
  CLI::App command("Sends only the weights that changed, bit for bit.", "sparsesync");
  command.formatter(std::make_shared<HelpFormatter>());
  command.set_version_flag("--version", SPARSESYNC_VERSION);
  command.require_subcommand(0, 1);
  command.footer(
      "A CHECKPOINT is a safetensors file, or a folder of them. The command of the Python\n"
      "package also takes a Hugging Face Hub id, such as openai-community/gpt2.\n"
      "A STORE is a directory, or a URL: http://, https://, s3://, gs://, az:// or ray://.\n"
      "'sparsesync VERB --help' lists a verb's options.");
  Verbs verbs(command, extensions.find_on_hub);
  add_analyze(verbs, extensions.load_renderer);
  for (const auto add :
       {add_diff, add_apply, add_digest, add_inspect, add_publish, add_pull, add_follow, add_status,
        add_log, add_compare, add_verify, add_anchor, add_compact, add_gc, add_serve}) {
    add(verbs);
  }

  if (!words.empty() && !words[0].starts_with('-')) require_verb(command, words[0]);
  std::reverse(words.begin(), words.end());
  try {
    command.parse(words);
  } catch (const CLI::Success& request) {
    return command.exit(request);
  } catch (const CLI::ParseError& error) {
    const auto chosen = command.get_subcommands();
    print_error(fmt::format("{}. See 'sparsesync {}--help'.", printable(hide_secrets(error.what())),
                            chosen.empty() ? "" : chosen[0]->get_name() + " "));
    return kUsage;
  }
  if (command.get_subcommands().empty()) {
    std::fputs(command.help().c_str(), stderr);
    return kUsage;
  }
  verbs.run_chosen();
  return 0;
}

}  // namespace

int run_command(std::vector<std::string> words, const Extensions& extensions) {
  try {
    return parse_and_run(std::move(words), extensions);
  } catch (const std::invalid_argument& error) {
    print_error(error.what());
    return kUsage;
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return kFailure;
}

}  // namespace sparsesync::cli
