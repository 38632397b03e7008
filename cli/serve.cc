#include <sys/resource.h>

#include <cstdlib>
#include <mutex>

#include "base/fail.h"
#include "base/folder.h"
#include "base/secrets.h"
#include "checkpoint/listing.h"
#include "relay/relay.h"
#include "relay/served_folder.h"
#include "relay/server.h"
#include "store/builtin.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct ServeArguments : StoreArguments {
  std::optional<std::string> listen;
  std::optional<std::string> token_file;
  std::optional<std::string> upstream;
  std::optional<std::uint64_t> keep;
  std::optional<std::uint64_t> max_connections;
};

// A connection holds a socket and a file. Returns how many of them the process can have.
std::size_t raise_file_limit() {
  constexpr rlim_t kOtherFiles = 128;
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  ::getrlimit(RLIMIT_NOFILE, &files);
  return (std::max(files.rlim_cur, 2 * kOtherFiles) - kOtherFiles) / 2;
}

class ScratchFolder {
 public:
  ScratchFolder() : path_(default_temporary_folder() / (std::string(kPrefix) + "XXXXXX")) {
    // What relays that were killed have left.
    for (const std::string& name : list_folder(default_temporary_folder())) {
      const fs::path other = default_temporary_folder() / name;
      std::error_code ignored;
      if (name.starts_with(kPrefix) && is_abandoned_cache(other)) fs::remove_all(other, ignored);
    }
    if (::mkdtemp(path_.data()) == nullptr) fail_io("create", path_, errno);
  }
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] fs::path path() const { return path_; }

 private:
  static constexpr std::string_view kPrefix = ".sparsesync-serve-";

  std::string path_;
};

void require_sensible(const ServeArguments& arguments, const std::optional<fs::path>& folder) {
  if (arguments.upstream && !folder) {
    fail<std::invalid_argument>(
        "with --upstream, STORE is the folder where the relay keeps its copies, not {}",
        quote(arguments.store));
  }
  if (folder && !arguments.upstream &&
      (arguments.keep || arguments.base || !arguments.store_options.empty())) {
    fail<std::invalid_argument>(
        "--keep, --base and --store-option are for a relay. Add --upstream");
  }
  std::error_code ignored;
  const auto source = arguments.upstream ? folder_of_store(*arguments.upstream) : std::nullopt;
  if (source &&
      fs::weakly_canonical(*source / "", ignored) == fs::weakly_canonical(*folder / "", ignored)) {
    fail<std::invalid_argument>("a relay cannot be its own upstream. Name another folder");
  }
}

void run_serve(const ServeArguments& arguments, Console& console) {
  const std::optional<fs::path> folder = folder_of_store(arguments.store);
  require_sensible(arguments, folder);
  ServerOptions options{.token = find_token(arguments.token_file)};
  options.listen = arguments.listen.value_or(options.listen);
  options.most_connections =
      std::min(arguments.max_connections.value_or(options.most_connections), raise_file_limit());
  Server server(options);

  std::mutex console_mutex;
  const Warn warn = [&](std::string_view message) {
    const std::lock_guard lock(console_mutex);
    console.warn(message);
  };
  std::optional<ScratchFolder> scratch;
  std::unique_ptr<ObjectSource> objects;
  const std::string& source = arguments.upstream ? *arguments.upstream : arguments.store;
  if (folder && !arguments.upstream) {
    objects = std::make_unique<ServedFolder>(*folder);
    if (!holds_stream(*folder)) {
      warn(fmt::format("{} holds no stream yet.", quote_path(*folder)));
    }
  } else {
    RelayOptions keeping{.base = arguments.base, .threads = arguments.threads};
    keeping.keep = arguments.keep.value_or(keeping.keep);
    std::shared_ptr<Store> upstream = open_named_store(source, arguments);
    objects = std::make_unique<Relay>(folder ? *folder : scratch.emplace().path(),
                                      std::move(upstream), keeping, warn);
  }
  {
    const std::lock_guard lock(console_mutex);
    console.print({{"url", server.url()}},
                  fmt::format("serving {} at {}", quote(source), server.url()));
  }
  Console::until_interrupted([&](const Deadline& deadline) { server.run(*objects, deadline); });
}

}  // namespace

void add_serve(Verbs& verbs) {
  const auto [verb, arguments] =
      verbs.add_for_store("serve", "Serve a stream over HTTP, or relay one", run_serve);
  verb.remove_option(verb.get_option("--timeout"));
  verb.add_option("--listen", arguments.listen,
                  "The default is 127.0.0.1:7330. Any but a loopback address needs a token")
      ->type_name("HOST:PORT");
  add_path(verb, "--token-file", arguments.token_file,
           "The token that clients must send (default: SPARSESYNC_TOKEN)");
  add_path(verb, "--upstream", arguments.upstream,
           "Relay this store, and keep the copies in the folder STORE")
      ->type_name("STORE");
  add_number(verb, "--keep", arguments.keep,
             "A relay retains at least this many versions (default: 64)", 1);
  add_number(verb, "--max-connections", arguments.max_connections, "The default is 2048", 1,
             UINT32_MAX);
}

}  // namespace sparsesync::cli
