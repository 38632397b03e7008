#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/series.h"
#include "checkpoint/watcher.h"
#include "delta/split.h"
#include "publish/delta_maker.h"
#include "sparsesync/publisher.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct PublishArguments : StoreArguments {
  std::vector<std::string> checkpoints;
  bool watch = false;
  double settle_seconds = 2;
  bool skips_base_upload = false;
  bool full = false;
  std::optional<DType> dtype;
  std::string metadata = "{}";
  std::uint64_t bucket_bytes = kGrowingBuckets;
  std::optional<std::uint64_t> keep;
  Profile profile = Profile::kSmallest;
  Split split;
};

constexpr Seconds kWatchInterval{0.2};
constexpr const char* kNameKey = "checkpoint";
constexpr const char* kTimeKey = "saved_ns";

void require_one_checkpoint(const fs::path& path) {
  if (is_folder(path) && !holds_weights(path) && !list_saved_checkpoints(path).empty()) {
    fail<NotFoundError>(
        "{} holds checkpoints, and is not one itself. Name them, oldest first, or pass --watch.",
        quote_path(path));
  }
  open_checkpoint(path);
}

class PublishVerb {
 public:
  PublishVerb(const PublishArguments& arguments, Console& console)
      : arguments_(arguments),
        console_(console),
        store_(open_named_store(arguments.store, arguments)),
        stream_(store_),
        is_full_(arguments.full) {
    require_valid_metadata(arguments.metadata);
    const Json metadata = Json::parse(arguments.metadata);
    if (metadata.contains(kNameKey) || metadata.contains(kTimeKey)) {
      fail<std::invalid_argument>("publish sets '{}' and '{}' itself. Use other keys in --metadata",
                                  kNameKey, kTimeKey);
    }
    const fs::path folder = arguments.store;
    if (holds_weights(folder) && !holds_stream(folder)) {
      fail<ConflictError>("{} is a checkpoint, not a store. Name the store first.",
                          quote_path(folder));
    }
  }

  void publish_listed() {
    // A mistake in any path stops the command before it publishes, or fences out a publisher.
    for (const std::string& path : arguments_.checkpoints) require_one_checkpoint(path);
    warn_of_shell_order(arguments_.checkpoints, console_);
    for (const std::string& path : arguments_.checkpoints) {
      const std::string name = name_of_checkpoint(path);
      print(publish(path, name), name);
    }
  }

  void watch() {
    const fs::path folder = arguments_.checkpoints[0];
    if (arguments_.checkpoints.size() != 1 || (is_present(folder) && !is_folder(folder))) {
      fail<std::invalid_argument>("--watch takes the one folder that checkpoints are saved into");
    }
    CheckpointWatcher watcher(folder, Seconds(arguments_.settle_seconds));
    watcher.skip(published_saves(), runtime_->now());
    if (!watcher.has_seen_any()) {
      console_.warn(
          fmt::format("waiting for .safetensors files, in {} or one folder below it. Pickle files "
                      "are never loaded.",
                      quote_path(folder)));
    }
    if (arguments_.base && !stream_.newest(console_.call())) start_publisher();
    std::optional<std::string> previous;
    console_.follow([&] {
      const std::optional<std::string> name = watcher.poll(runtime_->now());
      if (!name) return runtime_->sleep(kWatchInterval);
      const Report report = publish(watcher.path_of(*name), *name);
      watcher.mark_published(*name);
      print(report, *name);
      if (previous && series_of(*previous) != series_of(*name)) {
        console_.warn(fmt::format(
            "{} is not named like {}, and is now the newest version. Keep other models out of {}.",
            quote(*name), quote(*previous), quote_path(folder)));
      }
      previous = name;
    });
  }

 private:
  std::set<Save> published_saves() {
    std::set<Save> saves;
    if (!stream_.newest(console_.call())) return saves;
    for (const ManifestPtr& manifest : stream_.manifests(console_.call())) {
      const Json metadata = Json::parse(manifest->metadata);
      const Json name = metadata.value(kNameKey, Json());
      const Json time = metadata.value(kTimeKey, Json());
      if (name.is_string() && time.is_number_integer()) saves.insert({name, time});
    }
    return saves;
  }

  [[nodiscard]] PublisherOptions publisher_options() const {
    return {.base = arguments_.base,
            .upload_base = !arguments_.skips_base_upload,
            .resume = true,
            .dtype = arguments_.dtype,
            .profile = arguments_.profile,
            .keep = arguments_.keep,
            .bucket_bytes = arguments_.bucket_bytes,
            .threads = arguments_.threads,
            .snapshot_dir = arguments_.temporary_folder(),
            .split = arguments_.split};
  }

  void start_publisher() { publisher_.emplace(store_, publisher_options(), console_.call()); }

  void require_fit_to_base(const Checkpoint& checkpoint, const std::string& name) const {
    const Schema schema = Schema::of(Checkpoint(arguments_.base.value()).shards());
    const MismatchWording wording{"the base", name,
                                  "Pass the checkpoint that this run started from as --base."};
    require_match(checkpoint.shards(), {&schema, casting_for(publisher_options()), wording});
  }

  // It comes first, so that a wrong base starts no stream, and that another model's checkpoint
  // fences out no rightful publisher.
  void require_fit(const Checkpoint& checkpoint, const fs::path& path) {
    const ManifestPtr head = is_full_ ? nullptr : stream_.newest(console_.call());
    const std::string name = quote_path(path);
    if (!head) {
      if (arguments_.base && !is_full_) require_fit_to_base(checkpoint, name);
      return;
    }
    const std::shared_ptr<const Schema> schema = stream_.schema(*head, console_.call());
    const MismatchWording wording{
        "the stream", name,
        "Another model needs a store of its own. To cast floats, pass --dtype or "
        "--base. To change the stream's tensors, pass --full."};
    require_match(checkpoint.shards(), {schema.get(), casting_for(publisher_options()), wording});
  }

  Report publish(const fs::path& path, const std::string& name) {
    Checkpoint checkpoint(path);
    require_fit(checkpoint, path);
    if (!publisher_) {
      // A pattern that applies to nothing stops it before it fences out a publisher.
      choose_cuts(arguments_.split, Schema::of(checkpoint.shards()));
      start_publisher();
    }
    Json metadata = Json::parse(arguments_.metadata);
    metadata[kNameKey] = name;
    metadata[kTimeKey] = saved_at_ns(checkpoint);
    PublishOptions options{
        .metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace),
        .full = is_full_,
        .call = console_.call()};
    if (!checkpoint.listing().is_single_file) options.side_files = checkpoint.listing().folder;
    Report report = publisher_->publish(checkpoint, options);
    is_full_ = false;
    suggest_cast(report);
    return report;
  }

  void suggest_cast(const Report& report) {
    const bool is_mostly_f32 = report.dense_bytes > 3 * report.elements;
    if (report.full || !is_mostly_f32 || 2 * report.changed < report.elements) return;
    if (std::exchange(has_suggested_cast_, true)) return;
    console_.warn(
        "nearly every FP32 weight changes in a step. If the workers run BF16, start a stream with "
        "--dtype BF16, whose deltas are far smaller.");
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

  const PublishArguments& arguments_;
  Console& console_;
  std::shared_ptr<Runtime> runtime_ = system_runtime();
  std::shared_ptr<Store> store_;
  Stream stream_;
  std::optional<Publisher> publisher_;
  bool is_full_;
  bool has_suggested_cast_ = false;
};

void run_publish(const PublishArguments& arguments, Console& console) {
  PublishVerb verb(arguments, console);
  if (arguments.watch) {
    verb.watch();
  } else {
    verb.publish_listed();
  }
}

}  // namespace

void add_publish(Verbs& verbs) {
  const auto [verb, arguments] = verbs.add_for_store(
      "publish", "Start or continue a stream, replacing any other publisher", run_publish);
  add_path(verb, "CHECKPOINT", arguments.checkpoints,
           "Oldest first. With --watch, the one folder that they are saved into")
      ->required();
  CLI::Option* watch =
      verb.add_flag("--watch", arguments.watch, "Publish each checkpoint as it is finished");
  add_seconds(verb, "--settle", arguments.settle_seconds,
              "With --watch, how long a checkpoint must rest (default: 2)")
      ->needs(watch);
  verb.add_flag("--no-upload-base", arguments.skips_base_upload, "Every worker has the --base")
      ->needs("--base");
  verb.add_flag("--full", arguments.full,
                "Send the first checkpoint whole, so that names and shapes may change");
  add_dtype(verb, arguments.dtype, "Cast float tensors to this");
  verb.add_option("--metadata", arguments.metadata, "An object to store with each version")
      ->type_name("JSON");
  add_number(verb, "--bucket-bytes", arguments.bucket_bytes,
             "The size of a transfer (default: it follows the delta's size)",
             limits::kSmallestBucketBytes, limits::kBucketBytes);
  add_number(verb, "--keep", arguments.keep,
             "Retain at least this many versions, and remove what they do not need", 1);
  add_profile(verb, arguments.profile);
  add_split(verb, arguments.split);
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
