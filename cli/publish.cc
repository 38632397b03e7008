#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/watcher.h"
#include "sparsesync/publisher.h"
#include "stream/reader.h"
#include "tensor/layout.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

constexpr Seconds kWatchInterval{0.2};
constexpr const char* kNameKey = "checkpoint";

std::string last_name(fs::path path) {
  path = fs::absolute(path).lexically_normal();
  return path.has_filename() ? path.filename() : path.parent_path().filename();
}

class PublishVerb {
 public:
  PublishVerb(const Arguments& arguments, Console& console)
      : arguments_(arguments),
        console_(console),
        store_(open_store(arguments.store)),
        reader_(store_),
        is_full_(arguments.full) {
    require_valid_metadata(arguments.metadata);
  }

  void publish_listed() {
    // A mistake in any path stops the command before it publishes, or fences out a publisher.
    for (const std::string& path : arguments_.paths) Checkpoint{path};
    for (const std::string& path : arguments_.paths) publish(path, last_name(path));
  }

  void watch() {
    if (arguments_.paths.size() != 1) fail<std::invalid_argument>("--watch takes one folder");
    const fs::path folder = arguments_.paths[0];
    if (!is_folder(folder)) {
      if (is_present(folder)) fail<std::invalid_argument>("--watch takes a folder, not a file");
      console_.warn(fmt::format("waiting for {} to be created.", quote_path(folder)));
    }
    CheckpointWatcher watcher(folder, Seconds(arguments_.settle_seconds));
    skip_published(watcher);
    if (arguments_.base) start_publisher();
    console_.follow([&] {
      const std::optional<fs::path> ready = watcher.poll(runtime_->now());
      if (!ready) return runtime_->sleep(kWatchInterval);
      publish(*ready, watcher.name_of(*ready));
      watcher.mark_published(*ready);
    });
  }

 private:
  void skip_published(CheckpointWatcher& watcher) {
    const ManifestPtr head = reader_.head(Deadline(console_.call()));
    const Json name = head ? Json::parse(head->metadata).value(kNameKey, Json()) : Json();
    if (!name.is_string()) return;
    watcher.start_after(name, runtime_->now());
    // It may have been saved over while nobody was watching. If it was cast, its digest cannot
    // tell, and it is published again: at worst as a version that changes nothing.
    const fs::path path = watcher.path_of(name);
    if (!is_present(path) || name.get<std::string>().find('/') != std::string::npos) return;
    try {
      if (digest(*open_checkpoint(path), {arguments_.threads, console_.call()}) == head->digest)
        return;
    } catch (const Error&) {
      // It is being saved over right now.
    }
    watcher.offer_again(name);
  }

  // Another model's checkpoint must not fence out the stream's rightful publisher.
  void require_same_names(const Checkpoint& checkpoint) {
    const Deadline deadline(console_.call());
    const ManifestPtr head = reader_.head(deadline);
    if (!head || is_full_) return;
    Differences differences = Layout(checkpoint, *reader_.schema(*head, deadline)).differences();
    differences.unlike.clear();
    differences.require_none({"the stream", "the checkpoint", "To change them, pass --full."});
  }

  void start_publisher() {
    PublisherOptions options{
        .base = arguments_.base,
        .upload_base = !arguments_.skips_base_upload,
        .resume = true,
        .dtype = arguments_.dtype ? parse_dtype(*arguments_.dtype) : std::nullopt,
        .profile = arguments_.profile(),
        .keep = arguments_.keep,
        .threads = arguments_.threads,
        .snapshot_dir = arguments_.cache_dir.value_or(default_temporary_folder())};
    if (arguments_.bucket_bytes) options.bucket_bytes = *arguments_.bucket_bytes;
    publisher_.emplace(store_, std::move(options), console_.call());
  }

  void publish(const fs::path& path, const std::string& name) {
    Checkpoint checkpoint(path);
    if (!publisher_) {
      require_same_names(checkpoint);
      start_publisher();
    }
    Json metadata = Json::parse(arguments_.metadata);
    metadata.emplace(kNameKey, name);
    PublishOptions options{
        .metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace),
        .full = is_full_,
        .call = console_.call()};
    if (!checkpoint.listing().is_single_file) options.side_files = checkpoint.listing().folder;
    print(publisher_->publish(checkpoint, options), name);
    is_full_ = false;
  }

  void print(const Report& report, const std::string& name) {
    const std::string size = report.full ? fmt::format("in full, {}", format_bytes(report.bytes))
                                         : format_change(report.changed, report.elements,
                                                         report.bytes, report.dense_bytes);
    console_.print({{"version", report.version},
                    {"digest", report.digest},
                    {kNameKey, name},
                    {"full", report.full},
                    {"changed", report.changed},
                    {"elements", report.elements},
                    {"bytes", report.bytes},
                    {"dense_bytes", report.dense_bytes},
                    {"anchor_bytes", report.anchor_bytes}},
                   fmt::format("version {}: {}, {}", report.version, printable(name), size));
    if (!report.warning.empty()) console_.warn(report.warning);
  }

  const Arguments& arguments_;
  Console& console_;
  std::shared_ptr<Runtime> runtime_ = system_runtime();
  std::shared_ptr<Store> store_;
  StreamReader reader_;
  std::optional<Publisher> publisher_;
  bool is_full_;
};

}  // namespace

void run_publish(const Arguments& arguments, Console& console) {
  PublishVerb verb(arguments, console);
  if (arguments.watch) {
    verb.watch();
  } else {
    verb.publish_listed();
  }
}

}  // namespace sparsesync::cli
