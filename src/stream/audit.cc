#include "stream/audit.h"

#include "base/fail.h"
#include "delta/snapshot.h"
#include "delta/staged.h"
#include "delta/survey.h"

namespace sparsesync {
namespace {

class Auditor {
 public:
  Auditor(Courier& courier, fs::path spool_folder, Work& work)
      : courier_(courier),
        reader_(courier.reader()),
        spool_folder_(std::move(spool_folder)),
        work_(work) {}

  Audit run() {
    result_.newest = reader_.require_head(work_.deadline)->version;
    ManifestPtr previous;
    for (std::uint64_t version = 0; version <= result_.newest; ++version) {
      ManifestPtr manifest;
      if (!passes([&] { manifest = reader_.manifest(version, work_.deadline); })) weights_.reset();
      if (manifest && previous && manifest->parent != previous->checksum) {
        result_.problems.push_back(
            fmt::format("version {} does not follow the manifest before it.", version));
      }
      if (manifest) check_version(manifest);
      courier_.finish(version);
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
    try {
      check();
      return true;
    } catch (const NotFoundError& error) {
      result_.problems.emplace_back(error.what());
    } catch (const CorruptError& error) {
      result_.problems.emplace_back(error.what());
    }
    return false;
  }

  void check_version(const ManifestPtr& manifest) {
    if (result_.oldest == manifest->version && manifest->version < result_.newest &&
        !reader_.is_retained(*manifest, work_.deadline)) {
      ++result_.oldest;
      return;
    }
    if (manifest->side_files && manifest->side_files != checked_side_files_) {
      checked_side_files_ = manifest->side_files;
      passes([&] { reader_.side_files(*manifest, nullptr, work_.deadline); });
    }
    const bool is_sound = passes([&] { check_payload(manifest); });
    if (!is_sound) {
      weights_.reset();
      has_start_ = false;
    }
    passes([&] {
      const std::optional<PayloadRef> side = reader_.side_anchor(*manifest, work_.deadline);
      if (side) check_anchor(*manifest, *side);
    });
    if (weights_) {
      ++result_.rebuilt;
    } else if (is_sound) {
      ++result_.checksummed;
    }
  }

  void check_payload(const ManifestPtr& manifest) {
    if (manifest->kind != VersionKind::kDelta) weights_.reset();
    if (manifest->kind == VersionKind::kAnchor) return check_anchor(*manifest, manifest->payload);
    auto payloads = download(courier_.fetcher(), *manifest, manifest->payload, {}, work_.deadline);
    if (manifest->kind == VersionKind::kBase) {
      has_start_ = true;
      if (courier_.has_base()) start_from(courier_.fetch_all(manifest, work_));
    } else if (weights_) {
      const std::shared_ptr<const Schema> schema = payloads->schema();
      if (*schema != weights_->schema()) fail_damaged("a delta", "it changes the shapes");
      Staged staged(weights_->weights(), schema, nullptr, {}, std::nullopt);
      if (!staged.add(chain_of({payloads}, nullptr), staged.tensors(), work_).empty()) {
        fail<CorruptError>("the delta of version {} does not lead to its digest.",
                           manifest->version);
      }
      staged.commit(static_cast<int>(work_.pool.size()));
    }
  }

  void check_anchor(const Manifest& manifest, const PayloadRef& anchor) {
    const auto payloads = download(courier_.fetcher(), manifest, anchor, {}, work_.deadline);
    const std::vector<Start> starts(payloads->schema()->size(), {Origin::kAnchor});
    start_from({payloads->schema(), payloads->table().digests, starts, nullptr, payloads});
    has_start_ = true;
    ++result_.anchors;
  }

  void start_from(Chain chain) {
    ChainSource source(std::move(chain));
    if (weights_) return source.require_digests(survey(source, work_).digests);
    auto copy = std::make_unique<Snapshot>(source, SurveyOptions{}, spool_folder_, work_);
    source.require_digests(copy->digests());
    weights_ = std::move(copy);
  }

  Courier& courier_;
  StreamReader& reader_;
  fs::path spool_folder_;
  Work& work_;
  std::unique_ptr<Snapshot> weights_;
  bool has_start_ = false;
  std::optional<MetaRef> checked_side_files_;
  Audit result_;
};

}  // namespace

Audit audit_stream(Courier& courier, const std::optional<fs::path>& spool_folder, Work& work) {
  return Auditor(courier, spool_folder.value_or(default_temporary_folder()), work).run();
}

}  // namespace sparsesync
