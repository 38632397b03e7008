#include "base/fail.h"
#include "hook.h"
#include "store/url.h"
#include "sync/puller.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

void announce(const Pulled& pulled, const Arguments& arguments, Console& console) {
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
           {{"SPARSESYNC_DIR", fs::absolute(arguments.path)},
            {"SPARSESYNC_VERSION", std::to_string(manifest.version)},
            {"SPARSESYNC_DIGEST", manifest.digest},
            {"SPARSESYNC_METADATA", manifest.metadata}},
           console.prints_json());
}

}  // namespace

void run_pull(const Arguments& arguments, Console& console) {
  if (!scheme_of(arguments.path).empty()) {
    fail<std::invalid_argument>("DIR must be a folder, not {}. Name the store first",
                                quote(arguments.path));
  }
  Puller puller(open_named_store(arguments.store, arguments), arguments.path,
                {.base = arguments.base, .threads = arguments.threads});
  const auto pull = [&] {
    return puller.pull(arguments.version, Deadline(console.call()),
                       [&](const Pulled& pulled) { announce(pulled, arguments, console); });
  };
  if (!arguments.follow) {
    pull();
    return;
  }
  ManifestPtr handled;
  console.follow([&] {
    CallOptions untimed = console.call();
    untimed.timeout.reset();
    if (puller.await_newer(handled, Deadline(untimed))) handled = pull().manifest;
  });
}

}  // namespace sparsesync::cli
