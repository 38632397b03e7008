#include "maintain/audit.h"

#include "base/error_kind.h"
#include "base/fail.h"
#include "delta/scratch_weights.h"
#include "maintain/span_list.h"

namespace sparsesync {
namespace {

class Auditor {
 public:
  Auditor(StreamClient& client, fs::path spool_folder, CallContext& context)
      : client_(client),
        reader_(client.reader()),
        spool_folder_(std::move(spool_folder)),
        context_(context) {}

  AuditFindings run() {
    head_ = reader_.require_head(context_.deadline);
    result_.newest = head_->version;
    do_without_spans_on_failure([&] {
      const std::exception_ptr damage =
          catch_damage([&] { reader_.span_list(*head_, context_.deadline); });
      if (damage) result_.problems.push_back(message_of(damage) + " Run 'sparsesync compact'.");
    });
    spans_ = retained_spans(reader_, *head_, 0, context_.deadline);
    ManifestPtr previous;
    for (std::uint64_t version = 0; version <= result_.newest; ++version) {
      ManifestPtr manifest;
      if (!passes([&] { manifest = reader_.manifest(version, context_.deadline); }))
        weights_.reset();
      if (manifest && previous && manifest->parent != previous->checksum) {
        result_.problems.push_back(
            fmt::format("version {} does not follow the manifest before it.", version));
      }
      if (manifest) check_version(manifest);
      for (const DataRef& span : spans_) {
        if (span.from == version) check_span(span);
      }
      client_.forget_all_but(version);
      previous = manifest;
    }
    if (!has_start_) {
      result_.problems.push_back(fmt::format(
          "no sound anchor leads to version {}. Publish a full version.", result_.newest));
    }
    return std::move(result_);
  }

 private:
  template <typename Check>
  bool passes(Check check) {
    const std::exception_ptr damage = catch_damage(check);
    if (damage) result_.problems.push_back(message_of(damage));
    return !damage;
  }

  void check_version(const ManifestPtr& manifest) {
    if (result_.oldest == manifest->version && manifest->version < result_.newest &&
        !reader_.is_retained(*manifest, context_.deadline)) {
      ++result_.oldest;
      return;
    }
    if (manifest->side_files && manifest->side_files != checked_side_files_) {
      checked_side_files_ = manifest->side_files;
      passes([&] { reader_.side_files(*manifest, nullptr, context_.deadline); });
    }
    const bool is_sound = passes([&] { check_data(manifest); });
    if (!is_sound) {
      weights_.reset();
      has_start_ = false;
    }
    passes([&] {
      const std::optional<DataRef> side = reader_.side_anchor(*manifest, context_.deadline);
      if (side) check_anchor(*manifest, *side);
    });
    if (weights_) {
      ++result_.rebuilt;
    } else if (is_sound) {
      ++result_.checksummed;
    }
  }

  void check_data(const ManifestPtr& manifest) {
    reader_.cut_sums(*manifest, context_.deadline);
    if (manifest->kind != VersionKind::kDelta) weights_.reset();
    if (manifest->kind == VersionKind::kAnchor) return check_anchor(*manifest, manifest->data);
    auto payloads = download(client_.fetcher(), *manifest, manifest->data, {}, context_.deadline);
    if (manifest->kind == VersionKind::kBase) {
      has_start_ = true;
      if (client_.has_base()) start_from(client_.fetch_all(manifest, context_));
    } else if (weights_) {
      if (*payloads->schema() != weights_->weights().schema())
        fail_damaged("a delta", "it changes the shapes");
      const Chain chain = chain_of({payloads}, nullptr);
      if (catch_damage(
              [&] { weights_->advance(weights_->prepare(chain, context_), chain, context_); })) {
        fail<CorruptError>("the delta of version {} does not lead to its digest.",
                           manifest->version);
      }
    }
  }

  // Without the weights of its first version, only its checksums can be checked.
  void check_span(const DataRef& span) {
    const Deadline& deadline = context_.deadline;
    const std::exception_ptr damage = catch_damage([&] {
      if (!reader_.is_retained(*reader_.manifest(span.attempt.version, deadline), deadline)) return;
      const Chain chain = chain_of({download_span(client_, span, deadline)}, nullptr);
      if (weights_ && *chain.schema == weights_->weights().schema())
        weights_->prepare(chain, context_);
      ++result_.spans;
    });
    if (!damage) return;
    // A compactor may have removed it meanwhile.
    const std::vector<DataRef> now = retained_spans(reader_, *head_, 0, deadline);
    if (std::ranges::find(now, span.attempt, &DataRef::attempt) == now.end()) return;
    result_.problems.push_back(fmt::format(
        "the span from version {} to {} cannot be used, so workers go around it. 'sparsesync "
        "compact --repair' removes it, and builds it again if its first version is kept. {}",
        span.from.value(), span.attempt.version, message_of(damage)));
  }

  void check_anchor(const Manifest& manifest, const DataRef& anchor) {
    const auto payloads = download(client_.fetcher(), manifest, anchor, {}, context_.deadline);
    const std::vector<Start> starts(payloads->schema()->size(), {Origin::kAnchor});
    start_from({payloads->schema(), payloads->table().digests, starts, nullptr, payloads});
    has_start_ = true;
    ++result_.anchors;
  }

  void start_from(Chain chain) {
    if (!weights_) {
      weights_.emplace(std::move(chain), spool_folder_, context_);
      return;
    }
    ChainSource source(std::move(chain));
    source.require_digests(digest_weights(source, context_).digests);
  }

  StreamClient& client_;
  StreamReader& reader_;
  fs::path spool_folder_;
  CallContext& context_;
  ManifestPtr head_;
  std::vector<DataRef> spans_;
  std::optional<ScratchWeights> weights_;
  bool has_start_ = false;
  std::optional<MetaRef> checked_side_files_;
  AuditFindings result_;
};

}  // namespace

AuditFindings audit_stream(StreamClient& client, const std::optional<fs::path>& spool_folder,
                           CallContext& context) {
  return Auditor(client, spool_folder.value_or(default_temporary_folder()), context).run();
}

}  // namespace sparsesync
