#include "base/fail.h"
#include "hook.h"
#include "store/url.h"
#include "stream/reader.h"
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

void tell_of_wait(const std::shared_ptr<Store>& store, std::uint64_t version, Console& console) {
  try {
    const ManifestPtr head = StreamReader(store).head(Deadline(console.call()));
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

}  // namespace

void run_pull(const Arguments& arguments, Console& console) {
  if (!scheme_of(arguments.path).empty()) {
    fail<std::invalid_argument>("DIR must be a folder, not {}. Name the store first",
                                quote(arguments.path));
  }
  const std::shared_ptr<Store> store = open_named_store(arguments.store, arguments);
  Puller puller(store, arguments.path, {.base = arguments.base, .threads = arguments.threads});
  const auto pull = [&] {
    return puller.pull(arguments.version, Deadline(console.call()),
                       [&](const Pulled& pulled) { announce(pulled, arguments, console); });
  };
  if (!arguments.follow) {
    if (arguments.version) tell_of_wait(store, *arguments.version, console);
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
