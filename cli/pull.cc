#include "base/fail.h"
#include "hook.h"
#include "http/url.h"
#include "mirror/mirror_sync.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct PullArguments : StoreArguments {
  std::string folder;
  std::optional<std::uint64_t> version;
  bool follow = false;
  std::optional<std::string> exec;
};

void announce(const Pulled& pulled, const PullArguments& arguments, Console& console) {
  const Manifest& manifest = *pulled.manifest;
  if (pulled.has_changed_stream) console.warn("the mirror held another stream until now.");
  console.print({{"version", manifest.version},
                 {"digest", manifest.digest},
                 {"metadata", Json::parse(manifest.metadata)},
                 {"updated", pulled.has_written},
                 {"bytes", pulled.bytes}},
                fmt::format("version {}: {}, {} downloaded", manifest.version,
                            pulled.has_written ? "pulled and verified" : "already there, verified",
                            format_bytes(pulled.bytes)));
  if (!arguments.exec) return;
  run_hook(*arguments.exec,
           {{"SPARSESYNC_DIR", fs::absolute(arguments.folder)},
            {"SPARSESYNC_VERSION", std::to_string(manifest.version)},
            {"SPARSESYNC_DIGEST", manifest.digest},
            {"SPARSESYNC_METADATA", manifest.metadata}},
           console.prints_json());
}

void tell_of_wait(const std::shared_ptr<Store>& store, std::uint64_t version, Console& console) {
  try {
    const ManifestPtr head = Stream(store).newest(console.call());
    if (head && head->version >= version) return;
    console.warn(fmt::format(
        "waiting for version {}. {}", version,
        head ? fmt::format("The newest is {}.", head->version) : "There is no stream yet."));
  } catch (const TimeoutError&) {
    throw;
  } catch (const Error&) {
    return;  // The pull tries again, and reports it.
  }
}

void run_pull(const PullArguments& arguments, Console& console) {
  if (!scheme_of(arguments.folder).empty()) {
    fail<std::invalid_argument>("DIR must be a folder, not {}. Name the store first",
                                quote(arguments.folder));
  }
  const std::shared_ptr<Store> store = open_named_store(arguments.store, arguments);
  MirrorSync mirror_sync(store, arguments.folder,
                         {.base = arguments.base, .threads = arguments.threads});
  const auto pull = [&](const Deadline& deadline) {
    const HeldMirror held = mirror_sync.pull(arguments.version, deadline);
    announce(held, arguments, console);
    return held.manifest;
  };
  if (!arguments.follow) {
    const Deadline deadline(console.call());
    if (arguments.version) tell_of_wait(store, *arguments.version, console);
    pull(deadline);
    return;
  }
  ManifestPtr handled;
  console.follow([&] {
    if (mirror_sync.await_newer(handled, console.untimed()))
      handled = pull(Deadline(console.call()));
  });
}

}  // namespace

void add_pull(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("pull", "Keep a checkpoint folder at a version", run_pull);
  add_path(verb, "DIR", arguments.folder, "The mirror, which is patched in place")->required();
  CLI::Option* version = add_number(verb, "--version", arguments.version,
                                    "Wait for this version, or go back to it", 0);
  verb.add_flag("--follow", arguments.follow, "Keep pulling until stopped")->excludes(version);
  verb.add_option("--exec", arguments.exec,
                  "Run this in the shell after each verified version, holding DIR still. It gets "
                  "SPARSESYNC_DIR, SPARSESYNC_VERSION, SPARSESYNC_DIGEST and SPARSESYNC_METADATA")
      ->type_name("CMD");
}

}  // namespace sparsesync::cli
