#include "analyze/stream_steps.h"

#include "base/fail.h"
#include "delta/snapshot.h"
#include "delta/staged.h"
#include "stream/courier.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

constexpr std::uint64_t kMostPatchBytes = 32 * limits::kMiB;

class StreamSteps final : public Steps {
 public:
  StreamSteps(std::shared_ptr<Store> store, StreamStepsOptions options, const Deadline& deadline)
      : options_(std::move(options)),
        courier_(std::move(store), options_.base, options_.temporary_folder) {
    with_retries(deadline, [&](bool) { find_versions(deadline); });
    if (first_ == newest_) {
      fail<NotFoundError>("{} has just one version to compare.{} Publish another first.",
                          quote(courier_.reader().store().name()), note_ ? " " + *note_ : "");
    }
  }

  [[nodiscard]] const Schema& schema() const override { return *schema_; }
  [[nodiscard]] std::size_t count() const override { return newest_ - first_; }
  [[nodiscard]] std::vector<std::string> notes() const override {
    return note_ ? std::vector{*note_} : std::vector<std::string>();
  }

  void visit(std::size_t number, Work& work,
             const std::function<void(const Step&)>& visitor) override {
    if (number == 0) copy_first_version(work);
    const std::uint64_t version = first_ + number + 1;
    const auto [manifest, chain] = fetch(version, &weights_->digests(), work);
    Staged staged(weights_->weights(), schema_, nullptr, {}, kMostPatchBytes);
    const std::vector<std::size_t> wrong = staged.add(chain, staged.tensors(), work);
    if (!wrong.empty()) fail_wrong_result(*schema_, wrong);

    const ChainSource next(chain, &weights_->layout());
    const bool is_delta = manifest->kind == VersionKind::kDelta;
    visitor({{label(version - 1), label(version), manifest->metadata},
             weights_->layout(),
             Layout(next, *schema_),
             is_delta ? std::optional(manifest->payload.bytes) : std::nullopt});

    staged.commit(static_cast<int>(work.pool.size()));
    weights_->set_digests(chain.digests);
    courier_.finish(version);
  }

 private:
  static std::string label(std::uint64_t version) { return fmt::format("version {}", version); }

  void find_versions(const Deadline& deadline) {
    StreamReader& reader = courier_.reader();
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
                                      Work& work) {
    return with_retries(work.deadline, [&](bool) {
      const ManifestPtr manifest = courier_.reader().manifest(version, work.deadline);
      const Request request{
          .target = manifest, .tensors = schema_->all(), .live = live, .whole_buckets = true};
      return std::pair(manifest, courier_.fetch(request, work).chain);
    });
  }

  void copy_first_version(Work& work) {
    ChainSource source(fetch(first_, nullptr, work).second);
    weights_.emplace(source, SurveyOptions{}, options_.temporary_folder, work);
    source.require_digests(weights_->digests());
    courier_.finish(first_);
  }

  StreamStepsOptions options_;
  Courier courier_;
  std::shared_ptr<const Schema> schema_;
  std::uint64_t first_ = 0;
  std::uint64_t newest_ = 0;
  std::optional<std::string> note_;
  std::optional<Snapshot> weights_;
};

}  // namespace

std::unique_ptr<Steps> open_stream_steps(std::shared_ptr<Store> store, StreamStepsOptions options,
                                         const Deadline& deadline) {
  return std::make_unique<StreamSteps>(std::move(store), std::move(options), deadline);
}

}  // namespace sparsesync
