#include "command.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/secrets.h"
#include "help.h"
#include "validators.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsage = 2;
constexpr const char* kCommon = "Common options";

class Parser {
 public:
  explicit Parser(LoadRenderer load_renderer) {
    arguments_.load_renderer = std::move(load_renderer);
    app_.formatter(std::make_shared<HelpFormatter>());
    app_.set_version_flag("--version", SPARSESYNC_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "A CHECKPOINT is a safetensors file, or a folder of them.\n"
        "A STORE is a directory, or a URL: http://, https://, s3://, gs://, az:// or ray://.\n"
        "'sparsesync VERB --help' lists a verb's options.");
    add_analyze();
    add_file_verbs();
    add_publish();
    add_pull();
    add_follow();
    add_upkeep_verbs();
    add_serve();
  }

  int run(std::vector<std::string> words) {
    if (!words.empty() && !words[0].starts_with('-')) require_verb(words[0]);
    std::reverse(words.begin(), words.end());
    try {
      app_.parse(words);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      const auto chosen = app_.get_subcommands();
      print_error(fmt::format("{}. See 'sparsesync {}--help'.",
                              printable(hide_secrets(error.what())),
                              chosen.empty() ? "" : chosen[0]->get_name() + " "));
      return kUsage;
    }
    if (app_.get_subcommands().empty()) {
      std::fputs(app_.help().c_str(), stderr);
      return kUsage;
    }
    Console console(arguments_.json, arguments_.timeout);
    verbs_.at(app_.get_subcommands()[0])(arguments_, console);
    return 0;
  }

 private:
  using Verb = void (*)(const Arguments&, Console&);

  void require_verb(const std::string& word) const {
    std::string names;
    for (const CLI::App* verb : app_.get_subcommands({})) {
      if (verb->get_name() == word) return;
      names += (names.empty() ? "" : ", ") + verb->get_name();
    }
    fail<std::invalid_argument>("{} is not a verb. Use one of: {}", quote(word), names);
  }

  CLI::App& add_verb(const char* name, const char* purpose, Verb run_verb, bool computes = true) {
    CLI::App* verb = app_.add_subcommand(name, purpose);
    verbs_[verb] = run_verb;
    verb->group("Verbs")->footer("");
    verb->add_flag("--json", arguments_.json, "Print one JSON object for each result")
        ->group(kCommon);
    verb->add_option("--timeout", arguments_.timeout, "Give up on a step after this long")
        ->check(CLI::Range(0.0, 1e9).description(""))
        ->type_name("SECONDS")
        ->group(kCommon);
    if (computes) {
      verb->add_option("--threads", arguments_.threads, "Threads to compute with (default: 1)")
          ->transform(whole_number(1, limits::kThreads))
          ->type_name("N")
          ->group(kCommon);
    }
    return *verb;
  }

  template <typename Value>
  static CLI::Option* add_path(CLI::App& verb, const char* name, Value& value, const char* help) {
    return verb.add_option(name, value, help)->check(not_empty())->type_name("PATH");
  }

  template <typename Value>
  static CLI::Option* add_choice(CLI::App& verb, const char* name, Value& value,
                                 const std::vector<std::string>& choices, const char* help) {
    return verb.add_option(name, value, help)
        ->check(CLI::IsMember(choices).description(""))
        ->type_name(fmt::format("{}", fmt::join(choices, "|")));
  }

  CLI::App& add_store_verb(const char* name, const char* purpose, Verb run_verb,
                           bool rebuilds = true) {
    CLI::App& verb = add_verb(name, purpose, run_verb, rebuilds);
    add_path(verb, "STORE", arguments_.store, "The stream's folder, or its URL")->required();
    add_store_options(verb);
    if (rebuilds) add_base(verb);
    return verb;
  }

  void add_store_options(CLI::App& verb) {
    verb.add_option("--store-option", arguments_.store_options,
                    "Such as token_file=PATH or endpoint=URL. Keep secrets in the environment")
        ->allow_extra_args(false)
        ->check(name_and_value())
        ->type_name("NAME=VALUE");
  }

  void add_base(CLI::App& verb) {
    add_path(verb, "--base", arguments_.base, "The checkpoint that is the stream's version 0");
  }

  void add_dtype(CLI::App& verb, const char* help) {
    const std::map<std::string, std::string> spellings = {{"bf16", "BF16"},
                                                          {"bfloat16", "BF16"},
                                                          {"f16", "F16"},
                                                          {"fp16", "F16"},
                                                          {"float16", "F16"}};
    add_choice(verb, "--dtype", arguments_.dtype, {"BF16", "F16"}, help)
        ->transform(CLI::Transformer(spellings, CLI::ignore_case).description(""));
  }

  void add_profile(CLI::App& verb) {
    add_choice(
        verb, "--profile", arguments_.profile_name, {"smallest", "sliceable"},
        "sliceable is larger, and decodes without a tensor's other values (default: smallest)");
  }

  void add_cache_dir(CLI::App& verb) {
    add_path(verb, "--cache-dir", arguments_.cache_dir,
             "Where temporary files of the model's size go (default: TMPDIR)");
  }

  CLI::Option* add_version(CLI::App& verb, const char* help) {
    return verb.add_option("--version", arguments_.version, help)
        ->transform(whole_number(0, UINT64_MAX))
        ->type_name("N");
  }

  CLI::Option* add_keep(CLI::App& verb, const char* help) {
    return verb.add_option("--keep", arguments_.keep, help)
        ->transform(whole_number(1, UINT64_MAX))
        ->type_name("N");
  }

  void add_analyze() {
    CLI::App& verb = add_verb("analyze", "Measure what deltas would save on a run", run_analyze);
    add_path(verb, "RUN", arguments_.paths,
             "Checkpoints, oldest first, or the folder that holds them, or a STORE")
        ->required();
    verb.add_option("--bandwidth", arguments_.bandwidth,
                    "The link to the workers, such as 100Mbit or 1.5GB/s (default: 1Gbit)")
        ->check(bandwidth())
        ->type_name("SPEED");
    add_path(verb, "--html", arguments_.html, "Also write a report with plots, as one file");
    add_dtype(verb, "Measure float tensors as if cast to this");
    verb.add_option("--last", arguments_.last, "Measure only the newest steps")
        ->transform(whole_number(1, UINT64_MAX))
        ->type_name("N");
    add_store_options(verb);
    add_base(verb);
    add_cache_dir(verb);
  }

  void add_file_verbs() {
    CLI::App& diff = add_verb("diff", "Write the delta between two checkpoints", run_diff);
    add_path(diff, "OLD", arguments_.path, "The checkpoint that the receiver has")->required();
    add_path(diff, "NEW", arguments_.paths, "The checkpoint that it is to get")
        ->required()
        ->expected(1)
        ->allow_extra_args(false);
    add_path(diff, "-o,--output", arguments_.output, "The delta to write")->required();
    add_profile(diff);

    CLI::App& apply = add_verb("apply", "Rebuild a checkpoint from a base and deltas", run_apply);
    add_path(apply, "BASE", arguments_.path, "The checkpoint to start from")->required();
    add_path(apply, "DELTA", arguments_.paths, "Deltas, oldest first")->required();
    add_path(apply, "-o,--output", arguments_.output,
             "The checkpoint to write, laid out like BASE. It may be BASE")
        ->required();

    CLI::App& digest = add_verb("digest", "Print the digest of a checkpoint's tensors", run_digest);
    add_path(digest, "CHECKPOINT", arguments_.path, "A safetensors file or folder")->required();

    CLI::App& inspect = add_verb("inspect", "Check a delta and describe it", run_inspect, false);
    add_path(inspect, "DELTA", arguments_.path, "A file that diff wrote")->required();
  }

  void add_publish() {
    CLI::App& verb = add_store_verb(
        "publish", "Start or continue a stream, replacing any other publisher", run_publish);
    add_path(verb, "CHECKPOINT", arguments_.paths,
             "Oldest first. With --watch, the one folder that they are saved into")
        ->required();
    CLI::Option* watch =
        verb.add_flag("--watch", arguments_.watch, "Publish each checkpoint as it is finished");
    verb.add_option("--settle", arguments_.settle_seconds,
                    "With --watch, how long a checkpoint must rest (default: 2)")
        ->check(CLI::Range(0.0, 1e9).description(""))
        ->type_name("SECONDS")
        ->needs(watch);
    verb.add_flag("--no-upload-base", arguments_.skips_base_upload, "Every worker has the --base")
        ->needs("--base");
    verb.add_flag("--full", arguments_.full,
                  "Send the first checkpoint whole, so that names and shapes may change");
    add_dtype(verb, "Cast float tensors to this");
    verb.add_option("--metadata", arguments_.metadata, "An object to store with each version")
        ->type_name("JSON");
    verb.add_option("--bucket-bytes", arguments_.bucket_bytes,
                    "The size of a transfer (default: it follows the delta's size)")
        ->transform(whole_number(limits::kSmallestBucketBytes, limits::kBucketBytes))
        ->type_name("N");
    add_keep(verb, "Retain at least this many versions, and remove what they do not need");
    add_profile(verb);
    add_cache_dir(verb);
  }

  void add_pull() {
    CLI::App& verb = add_store_verb("pull", "Keep a checkpoint folder at a version", run_pull);
    add_path(verb, "DIR", arguments_.path, "The mirror, which is patched in place")->required();
    CLI::Option* version = add_version(verb, "Wait for this version, or go back to it");
    verb.add_flag("--follow", arguments_.follow, "Keep pulling until stopped")->excludes(version);
    verb.add_option("--exec", arguments_.exec,
                    "Run this in the shell after each verified version, holding DIR still. It gets "
                    "SPARSESYNC_DIR, SPARSESYNC_VERSION, SPARSESYNC_DIGEST and SPARSESYNC_METADATA")
        ->type_name("CMD");
  }

  void add_follow() {
    CLI::App& verb =
        add_store_verb("follow", "Keep running vLLM or SGLang servers up to date", run_follow);
    add_path(verb, "SERVER", arguments_.paths,
             "Such as http://127.0.0.1:8000. An API key goes in SPARSESYNC_SERVER_KEY")
        ->required()
        ->type_name("URL");
    add_choice(verb, "--engine", arguments_.engine, {"vllm", "sglang"},
               "vLLM needs the plug-in, and SGLang a mirror (default: vllm)");
    add_path(verb, "--mirror", arguments_.mirror,
             "The folder to patch in place for SGLang, which must see it at the same path");
    add_choice(verb, "--in-flight", arguments_.in_flight, {"keep", "abort", "wait"},
               "What a pause does with running requests. Kept ones go on with the new weights "
               "(default: keep)");
    add_path(verb, "--ready-file", arguments_.ready_file,
             "Exists only while every server serves a version of the stream");
  }

  void add_upkeep_verbs() {
    add_store_verb("log", "List a stream's versions", run_log, false);
    add_cache_dir(add_store_verb("verify", "Rebuild and check every retained version", run_verify));

    CLI::App& anchor =
        add_store_verb("anchor", "Add a full copy of a version, for late joiners", run_anchor);
    add_version(anchor, "The default is the newest");
    add_cache_dir(anchor);

    CLI::App& gc = add_store_verb("gc", "Remove all but the newest versions", run_gc);
    add_keep(gc, "How many versions to keep")->required();
    add_cache_dir(gc);
  }

  void add_serve() {
    CLI::App& verb = add_store_verb("serve", "Serve a stream over HTTP, or relay one", run_serve);
    verb.remove_option(verb.get_option("--timeout"));
    verb.add_option("--listen", arguments_.listen,
                    "The default is 127.0.0.1:7330. Any but a loopback address needs a token")
        ->type_name("HOST:PORT");
    add_path(verb, "--token-file", arguments_.token_file,
             "The token that clients must send (default: SPARSESYNC_TOKEN)");
    add_path(verb, "--upstream", arguments_.upstream,
             "Relay this store, and keep the copies in the folder STORE")
        ->type_name("STORE");
    add_keep(verb, "A relay retains at least this many versions (default: 64)");
    verb.add_option("--max-connections", arguments_.max_connections, "The default is 2048")
        ->transform(whole_number(1, UINT32_MAX))
        ->type_name("N");
  }

  CLI::App app_{"Sends only the weights that changed, bit for bit.", "sparsesync"};
  Arguments arguments_;
  std::map<const CLI::App*, Verb> verbs_;
};

}  // namespace

int run_command(std::vector<std::string> words, LoadRenderer load_renderer) {
  try {
    return Parser(std::move(load_renderer)).run(std::move(words));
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
