#include "analyze/stream_steps.h"

#include "analyze/units.h"
#include "base/fail.h"
#include "delta/scratch_weights.h"
#include "maintain/span_list.h"
#include "stream/client.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

class StreamSteps final : public TrainingSteps {
 public:
  StreamSteps(std::shared_ptr<Store> store, StreamStepsOptions options, const Deadline& deadline)
      : options_(std::move(options)),
        client_(std::move(store), open_base(options_.base), options_.temporary_folder) {
    with_retries(deadline, [&](bool) { find_versions(deadline); });
    spans_ = retained_spans(client_.reader(), *client_.reader().manifest(newest_, deadline),
                            first_ + 1, deadline);
    if (first_ == newest_) {
      fail<NotFoundError>("{} has just one version to compare.{} Publish another first.",
                          quote(client_.reader().store().name()), note_ ? " " + *note_ : "");
    }
  }

  [[nodiscard]] const Schema& schema() const override { return *schema_; }
  [[nodiscard]] std::size_t count() const override { return newest_ - first_; }
  [[nodiscard]] std::vector<std::string> notes() const override {
    std::vector<std::string> notes;
    if (note_) notes.push_back(*note_);
    if (!spans_.empty()) {
      std::uint64_t bytes = 0;
      for (const DataRef& span : spans_) bytes += span.bytes;
      notes.push_back(
          fmt::format("The store also has {} span{} within these versions, of {} in all. Only "
                      "a worker that is behind downloads them, so the figures leave them out.",
                      spans_.size(), spans_.size() == 1 ? "" : "s", format_bytes(bytes)));
    }
    return notes;
  }

  void visit(std::size_t number, CallContext& context,
             const std::function<void(const TrainingStep&)>& visitor) override {
    if (number == 0) copy_first_version(context);
    const std::uint64_t version = first_ + number + 1;
    const DigestedWeights& before = weights_->weights();
    const auto [manifest, chain] = fetch(version, &before.digests(), context);
    PendingWrite write = weights_->prepare(chain, context);

    const ChainSource next(chain, &before.map());
    const bool is_delta = manifest->kind == VersionKind::kDelta;
    visitor({{label(version - 1), label(version), manifest->metadata},
             before.map(),
             TensorMap(next, *schema_),
             is_delta ? std::optional(manifest->data.bytes) : std::nullopt});

    weights_->advance(std::move(write), chain, context);
    client_.forget_all_but(version);
  }

 private:
  static std::string label(std::uint64_t version) { return fmt::format("version {}", version); }

  void find_versions(const Deadline& deadline) {
    StreamReader& reader = client_.reader();
    const ManifestPtr head = reader.require_head(deadline);
    schema_ = reader.schema(*head, deadline);
    newest_ = head->version;
    for (first_ = newest_; first_ > 0 && count() != options_.last; --first_) {
      const ManifestPtr earlier = reader.manifest(first_ - 1, deadline);
      if (!reader.is_retained(*earlier, deadline)) {
        note_ = fmt::format("The versions before {} are no longer kept.", first_);
      } else if (earlier->schema != head->schema) {
        note_ = fmt::format("The versions before {} have other tensors, and are left out.", first_);
      }
      if (note_) return;
      reader.keep_only(newest_);
    }
  }

  std::pair<ManifestPtr, Chain> fetch(std::uint64_t version, const TensorDigests* live,
                                      CallContext& context) {
    return with_retries(context.deadline, [&](bool) {
      const ManifestPtr manifest = client_.reader().manifest(version, context.deadline);
      const FetchRequest request{.target = manifest,
                                 .tensors = schema_->all(),
                                 .live = live,
                                 .whole_buckets = true,
                                 .likely_start = version - 1};
      return std::pair(manifest, client_.fetch(request, context).chain);
    });
  }

  void copy_first_version(CallContext& context) {
    weights_.emplace(fetch(first_, nullptr, context).second, options_.temporary_folder, context);
    client_.forget_all_but(first_);
  }

  StreamStepsOptions options_;
  StreamClient client_;
  std::shared_ptr<const Schema> schema_;
  std::uint64_t first_ = 0;
  std::uint64_t newest_ = 0;
  std::optional<std::string> note_;
  std::vector<DataRef> spans_;
  std::optional<ScratchWeights> weights_;
};

}  // namespace

std::unique_ptr<TrainingSteps> open_stream_steps(std::shared_ptr<Store> store,
                                                 StreamStepsOptions options,
                                                 const Deadline& deadline) {
  return std::make_unique<StreamSteps>(std::move(store), std::move(options), deadline);
}

}  // namespace sparsesync
