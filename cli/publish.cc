#include "base/fail.h"
#include "base/folder.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/series.h"
#include "checkpoint/watcher.h"
#include "delta/split.h"
#include "publish/fitter.h"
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
  std::optional<Quantization> quantize;
  std::vector<std::string> quantize_skip;
};

constexpr Seconds kWatchInterval{0.2};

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
    if (metadata.contains(kSaveNameKey) || metadata.contains(kSaveTimeKey)) {
      fail<std::invalid_argument>("publish sets '{}' and '{}' itself. Use other keys in --metadata",
                                  kSaveNameKey, kSaveTimeKey);
    }
    const fs::path folder = arguments.store;
    if (holds_weights(folder) && !holds_stream(folder)) {
      fail<ConflictError>("{} is a checkpoint, not a store. Name the store first.",
                          quote_path(folder));
    }
  }

  void publish_listed() {
    // A mistake in any path stops the command before it publishes, or fences out a publisher.
    std::vector<std::string> paths;
    for (const std::string& given : arguments_.checkpoints)
      require_one_checkpoint(paths.emplace_back(arguments_.locate(given)));
    warn_of_shell_order(arguments_.checkpoints, console_);
    for (std::size_t i = 0; i < paths.size(); ++i) {
      const std::string& given = arguments_.checkpoints[i];
      const std::string name = paths[i] == given ? name_of_checkpoint(given) : given;
      print(publish(paths[i], name), name);
      if (i == 0 && !arguments_.base) first_.emplace(paths[0]);
    }
  }

  void watch() {
    const fs::path folder = arguments_.checkpoints[0];
    if (arguments_.checkpoints.size() != 1 || (is_present(folder) && !is_folder(folder))) {
      fail<std::invalid_argument>("--watch takes the one folder that checkpoints are saved into");
    }
    CheckpointWatcher watcher(folder, Seconds(arguments_.settle_seconds));
    watcher.skip(published_saves(), runtime_->now());
    if (holds_stream(folder) && !holds_stream(arguments_.store)) {
      fail<ConflictError>("{} is a store. Name the store first, and then the checkpoints' folder.",
                          quote_path(folder));
    }
    if (!is_present(folder)) {
      console_.warn(fmt::format("{} does not exist. Waiting for it.", quote_path(folder)));
    } else if (!watcher.has_seen_any()) {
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
    for (const ManifestPtr& manifest : stream_.manifests({}, console_.call())) {
      const Json metadata = Json::parse(manifest->metadata);
      const Json name = metadata.value(kSaveNameKey, Json());
      const Json time = metadata.value(kSaveTimeKey, Json());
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
            .split = arguments_.split,
            .quantize = arguments_.quantize,
            .quantize_skip = arguments_.quantize_skip};
  }

  void start_publisher() {
    publisher_.emplace(store_, options_, console_.call());
    advise(publisher_->take_advice());
  }

  void advise(const std::vector<std::string>& texts) {
    advice_.add_all(texts);
    for (const std::string& text : advice_.take()) console_.warn(text);
  }

  // It comes first, so that a wrong base starts no stream, and that another model's checkpoint
  // fences out no rightful publisher.
  void require_fit(Source& weights, const fs::path& path, const Schema* stream, Occasion occasion,
                   CallContext& context) {
    if (!fitter_) fitter_.emplace(options_, stream, advice_);
    const std::string name = quote_path(path);
    if (stream != nullptr) {
      fitter_->require_fit(weights, *stream, occasion,
                           {"the stream", name,
                            "Another model needs a store of its own. If the run's base has the "
                            "tensors that are missing, pass it as --base. "
                            "To change the stream's tensors, pass --full.",
                            "To cast floats, pass --dtype or --base. To quantize them as the "
                            "stream has them, pass --quantize."},
                           context);
    } else if (const Schema* base = fitter_->base_schema()) {
      fitter_->require_fit(
          weights, *base, occasion,
          {"the base", name, "Pass the checkpoint that this run started from as --base.",
           "To cast floats, pass --dtype."},
          context);
    }
  }

  Report publish(const fs::path& path, const std::string& name) {
    Checkpoint checkpoint(path);
    CallContext context(arguments_.threads, Deadline(console_.call()));
    const ManifestPtr head = is_full_ ? nullptr : stream_.newest(console_.call());
    const std::shared_ptr<const Schema> schema =
        head ? stream_.schema(*head, console_.call()) : nullptr;
    const Occasion occasion = head && head->version > 0 ? Occasion::kDelta : Occasion::kAfterBase;
    std::optional<FittedSource> fitted;
    if (first_ && schema) {
      choose_names(checkpoint, *schema);
      FitOptions how = fitting_to(*first_, *schema, additions_on(occasion));
      if (from_first_) how.keepable = &*from_first_;
      fitted.emplace(checkpoint, how, context).require_true_copies();
      is_full_ = fitted->fit().needs_full_version;
    }
    Source& weights = fitted ? fitted->source() : checkpoint;
    if (!is_full_) require_fit(weights, path, schema.get(), occasion, context);
    if (!publisher_) {
      // A pattern that applies to nothing stops it before it fences out a publisher.
      choose_cuts(arguments_.split, sent_schema(checkpoint));
      start_publisher();
    }
    Json metadata = Json::parse(arguments_.metadata);
    metadata[kSaveNameKey] = name;
    metadata[kSaveTimeKey] = saved_at_ns(checkpoint);
    PublishOptions options{
        .metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace),
        .full = is_full_,
        .call = console_.call()};
    if (!checkpoint.listing().is_single_file) options.side_files = checkpoint.listing().folder;
    Report report = publisher_->publish(weights, options);
    is_full_ = false;
    if (fitted) {
      advise(fitted->fit().advice("the first checkpoint", "the later ones"));
      from_first_ = fitted->fit().from_base();
    }
    advise(publisher_->take_advice());
    return report;
  }

  [[nodiscard]] Schema sent_schema(const Checkpoint& checkpoint) const {
    Schema schema = Schema::of(checkpoint.shards());
    if (!arguments_.quantize) return schema;
    const QuantizationPlan plan(*arguments_.quantize, arguments_.quantize_skip);
    schema = plan.quantized(schema);
    if (!arguments_.base) plan.require_effect(schema);
    return schema;
  }

  void print(const Report& report, const std::string& name) {
    const std::string size = report.full ? fmt::format("in full, {}", format_bytes(report.bytes))
                                         : format_change(report.changed, report.elements,
                                                         report.bytes, report.dense_bytes);
    console_.print({{"version", report.version},
                    {"digest", report.digest},
                    {kSaveNameKey, name},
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
  StreamAdmin stream_;
  const PublisherOptions options_ = publisher_options();
  Advice advice_;
  std::optional<Fitter> fitter_;
  std::optional<Checkpoint> first_;  // Without a base, it supplies what later checkpoints lack.
  std::optional<std::set<std::string>> from_first_;
  std::optional<Publisher> publisher_;
  bool is_full_;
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
  add_quantize(verb, arguments.quantize, arguments.quantize_skip, "Send the linear layers as FP8");
  verb.add_option("--metadata", arguments.metadata, "An object to store with each version")
      ->type_name("JSON");
  add_number(verb, "--bucket-bytes", arguments.bucket_bytes,
             "The size of a transfer (default: it follows the delta's size)",
             limits::kSmallestBucketBytes, limits::kBucketBytes)
      ->transform(size_with_unit())
      ->type_name("SIZE");
  add_number(verb, "--keep", arguments.keep,
             "Retain at least this many versions, and remove what they do not need", 1);
  add_profile(verb, arguments.profile);
  add_split(verb, arguments.split);
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
