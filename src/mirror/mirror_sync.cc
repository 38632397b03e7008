#include "mirror/mirror_sync.h"

#include <unistd.h>

#include "base/fail.h"
#include "base/folder.h"
#include "delta/update_builder.h"
#include "delta/update_kind.h"
#include "stream/await.h"
#include "stream/retry.h"
#include "stream/stream_tiles.h"

namespace sparsesync {
namespace {

constexpr Seconds kLockPoll{0.02};

Claim claim_of(const Manifest& manifest) {
  return {manifest.stream, manifest.version, manifest.digest};
}

// A folder that cannot be read fails the check.
bool passes(const std::function<bool()>& check) {
  try {
    return check();
  } catch (const TimeoutError&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

// Adds the time for which it lives to a phase.
class Stopwatch {
 public:
  Stopwatch(double& seconds, const CallContext& context)
      : seconds_(seconds), clock_(context.deadline.runtime()) {}
  ~Stopwatch() { seconds_ += (clock_.now() - start_).count(); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  double& seconds_;
  Runtime& clock_;
  Seconds start_ = clock_.now();
};

}  // namespace

MirrorSync::MirrorSync(std::shared_ptr<Store> store, fs::path folder, MirrorSyncOptions options)
    : folder_(std::move(folder)),
      options_(std::move(options)),
      process_(::getpid()),
      // TMPDIR is often small, and the mirror's own file system has room for a model.
      client_(std::move(store), open_base(options_.base), MirrorFolder::private_folder(folder_)) {
  if (holds_stream(folder_)) {
    fail<ConflictError>("{} is a store, and cannot be a mirror. Check the arguments.",
                        quote_path(folder_));
  }
  std::error_code ignored;
  const std::optional<fs::path>& base = options_.base;
  if (base && fs::equivalent(is_folder(*base) ? *base : folder_of(*base), folder_, ignored)) {
    fail<ConflictError>(
        "the base {} lies in the mirror, where it would be patched. Leave out the base to update "
        "it in place, or name another folder.",
        quote_path(*options_.base));
  }
}

HeldMirror MirrorSync::pull(std::optional<std::uint64_t> version, const Deadline& deadline) {
  return pull_found([&] { return await_manifest(client_.reader(), version, deadline); }, !version,
                    Trust::kNone, deadline);
}

HeldMirror MirrorSync::pull_exactly(const ManifestPtr& version, const Deadline& deadline,
                                    Trust trust) {
  const auto find = [&] {
    client_.reader().keep_only(version->version);
    client_.reader().set_head(version);
    return version;
  };
  return pull_found(find, false, trust, deadline);
}

// Each try finds the version anew, since the location may hold another stream by now.
HeldMirror MirrorSync::pull_found(const std::function<ManifestPtr()>& find, bool takes_newer,
                                  Trust trust, const Deadline& deadline) {
  CallContext context(options_.threads, deadline);
  StreamReader& reader = client_.reader();
  if (prefetcher_) prefetcher_->stop_fetching(deadline);
  prefetcher_.reset();
  const std::uint64_t bytes_before = reader.downloaded_bytes();
  HeldMirror held{{find()}};
  const Seconds start = deadline.runtime().now();
  held.info.kind = UpdateKind::kCatchUp;
  if (options_.is_private) {
    // If this fails, opening the mirror says why.
    std::error_code ignored;
    fs::create_directory(folder_, ignored);
    fs::permissions(folder_, fs::perms::owner_all, ignored);
  }
  // Anew, in case the folder was removed, and its lock with it.
  mirror_ = std::make_unique<MirrorFolder>(folder_);
  held.lock.reset(mirror_.get());
  with_retries(deadline, [&](bool is_retry) {
    if (is_retry) held.manifest = find();
    lock_at_version(held, takes_newer, is_retry, trust, context);
  });
  client_.forget_all_but(held.manifest->version);
  has_pulled_ = true;
  accepted_side_files_.clear();
  UpdateInfo& info = held.info;
  info.version = held.manifest->version;
  info.digest = held.manifest->digest;
  info.metadata = held.manifest->metadata;
  info.bytes = reader.downloaded_bytes() - bytes_before;
  info.undoable = false;
  if (held.has_changed_stream) info.warning = "the mirror held another stream until now.";
  if (!held.restored_files.empty()) {
    info.warning = fmt::format(
        "something had changed or removed {} in the mirror, which now has the stream's again.",
        quote_some(held.restored_files));
  }
  info.fetch_seconds =
      (deadline.runtime().now() - start).count() - info.verify_seconds - info.commit_seconds;
  return held;
}

std::shared_ptr<const LocalCopy> MirrorSync::open(std::shared_ptr<const Schema> schema) const {
  return std::make_shared<const LocalCopy>(open_folder(folder_), std::move(schema));
}

void MirrorSync::discard_if_private() const {
  std::error_code ignored;
  if (options_.is_private && process_ == ::getpid()) fs::remove_all(folder_, ignored);
}

MirrorLock MirrorSync::hold_at(const Manifest& manifest) {
  if (mirror_->try_lock(File::Lock::kShared) && mirror_->state().claim == claim_of(manifest)) {
    return MirrorLock(mirror_.get());
  }
  mirror_->unlock();
  fail<ConflictError>("the mirror {} has moved on from version {}. Prepare again.",
                      quote_path(folder_), manifest.version);
}

bool MirrorSync::await_newer(const ManifestPtr& handled, const Deadline& deadline) {
  ManifestPtr head = look_for_head(client_.reader(), deadline);
  if (!head) head = client_.reader().require_head(deadline);
  if (!handled || head->checksum != handled->checksum) return true;
  if (!prefetcher_) {
    prefetcher_.emplace(client_.reader().store(), *head, client_.fetcher(),
                        client_.reader().round_trip(), deadline);
  }
  await_version(client_.reader().store(), head->version + 1, Seconds(1), deadline);
  return false;
}

// Ends with the shared lock held. It never blocks on a lock: while it waits to write, another
// process may write the same version, and then hold it for long.
void MirrorSync::lock_at_version(Pulled& pulled, bool takes_newer, bool is_retry, Trust trust,
                                 CallContext& context) {
  const Deadline patience = context.deadline.for_waiting();
  const auto lock = [&](File::Lock kind) {
    if (!mirror_->try_lock(kind)) return false;
    const std::optional<Claim>& claim = mirror_->state().claim;
    if (takes_newer && claim && claim->stream == pulled.manifest->stream &&
        claim->version > pulled.manifest->version) {
      // If the store goes on lacking that version, it has been restored from a backup.
      const std::exception_ptr lack = catch_damage(
          [&] { pulled.manifest = client_.reader().manifest(claim->version, context.deadline); });
      if (lack && !is_retry) std::rethrow_exception(lack);
    }
    return true;
  };
  std::optional<Claim> written;
  std::optional<Claim> refuted;
  while (true) {
    if (lock(File::Lock::kShared)) {
      const Claim wanted = claim_of(*pulled.manifest);
      if (mirror_->state().claim == wanted && refuted != wanted) {
        if (written == wanted || trust == Trust::kClaim) return;
        const Stopwatch verifying(pulled.info.verify_seconds, context);
        if (verify(*pulled.manifest, context)) return;
        refuted = wanted;
      }
      mirror_->unlock();
    }
    if (lock(File::Lock::kExclusive)) {
      const std::optional<Claim> claim = mirror_->state().claim;
      if (claim && claim->stream != pulled.manifest->stream) pulled.has_changed_stream = true;
      if (claim == refuted) mirror_->drop_claim();
      update(pulled, claim, is_retry, context);
      if (refuted || (has_pulled_ && !claim)) {
        pulled.info.kind = UpdateKind::kRepair;
        pulled.info.repaired_tensors = pulled.info.changed_tensors;
      }
      pulled.has_written = true;
      written = claim_of(*pulled.manifest);
      refuted.reset();
    } else {
      patience.sleep(kLockPoll * (1 + context.deadline.runtime().random() % 4),
                     "waiting for another process to release the mirror");
    }
  }
}

MirrorSync::Condition MirrorSync::inspect(const Manifest& manifest, const Deadline& deadline) {
  CallContext context(options_.threads, deadline);
  MirrorFolder folder(folder_);
  if (!folder.try_lock(File::Lock::kShared)) return Condition::kBeingWritten;
  const std::optional<Claim>& claim = folder.state().claim;
  if (claim && claim != claim_of(manifest)) return Condition::kMovedByOthers;
  const bool is_intact =
      claim && has_accepted_side_files(folder) && has_weights_of(manifest, context);
  return is_intact ? Condition::kIntact : Condition::kDamaged;
}

void MirrorSync::accept_side_files() {
  passes([&] { return accepted_side_files_.insert(mirror_->hash_side_files()).second; });
}

bool MirrorSync::has_accepted_side_files(const MirrorFolder& folder) const {
  return passes([&] { return accepted_side_files_.contains(folder.hash_side_files()); });
}

bool MirrorSync::verify(const Manifest& manifest, CallContext& context) {
  const SideFiles files = files_of(manifest, context.deadline).side_files;
  return passes([&] { return mirror_->holds(files); }) && has_weights_of(manifest, context);
}

bool MirrorSync::has_weights_of(const Manifest& manifest, CallContext& context) {
  return passes([&] {
    return to_hex(digest_weights(*open_folder(folder_), context).digest()) == manifest.digest;
  });
}

void MirrorSync::update(Pulled& pulled, const std::optional<Claim>& from, bool is_retry,
                        CallContext& context) {
  const ManifestPtr& target = pulled.manifest;
  mirror_->recover();
  const MirrorFiles files = files_of(*target, context.deadline);
  if (!mirror_->foreign_weights().empty()) adopt(context);
  mirror_->require_room_for(files.side_files);
  if (from)
    pulled.restored_files = altered_files(*from, *target, files.side_files, context.deadline);
  if (!patch(pulled, files.style, is_retry, context)) {
    Chain chain = client_.fetch_all(target, context);
    const std::shared_ptr<const Schema> schema = chain.schema;
    ChainSource source(std::move(chain));
    if (pulled.info.kind != UpdateKind::kRepair) pulled.info.kind = UpdateKind::kFull;
    pulled.info.changed_tensors = schema->names(schema->all());
    const Stopwatch writing(pulled.info.commit_seconds, context);
    mirror_->rebuild(source, *schema, files, context);
  }
  mirror_->finish(files.side_files, claim_of(*target));
}

// Those that the mirror lacks, although the version that it was at has them too.
std::vector<std::string> MirrorSync::altered_files(const Claim& from, const Manifest& target,
                                                   const SideFiles& files,
                                                   const Deadline& deadline) {
  std::vector<std::string> names;
  for (const auto& [name, content] : files) {
    if (!mirror_->holds(name, content)) names.push_back(name);
  }
  if (names.empty() || from.stream != target.stream || has_accepted_side_files(*mirror_)) return {};
  StreamReader& reader = client_.reader();
  FileList before;
  catch_damage([&] {
    const ManifestPtr held = reader.manifest(from.version, deadline);
    if (held->digest == from.digest) before = reader.file_list(*held, deadline);
  });
  FileList after = reader.file_list(target, deadline);
  std::erase_if(names, [&](const std::string& name) {
    return !before.contains(name) || before[name].content_hash != after[name].content_hash;
  });
  return names;
}

// False if the folder does not hold the version's names and shapes.
bool MirrorSync::patch(Pulled& pulled, const FileStyle& style, bool is_retry,
                       CallContext& context) {
  const ManifestPtr& target = pulled.manifest;
  const std::unique_ptr<Checkpoint> weights = mirror_->open_for_patching();
  if (!weights) {
    if (mirror_->state().claim) pulled.info.kind = UpdateKind::kRepair;
    mirror_->drop_claim();
    return false;
  }
  const std::shared_ptr<const Schema> schema = client_.reader().schema(*target, context.deadline);
  if (TensorMap(*weights, *schema).differences().any()) return false;
  // Only a full version can bring another style.
  const std::optional<Claim>& claim = mirror_->state().claim;
  const bool passes_full_version =
      claim && (claim->stream != target->stream || claim->version < target->root);
  if (passes_full_version && target->kind != VersionKind::kBase && style != FileStyle() &&
      style != style_of(*weights))
    return false;
  std::optional<std::uint64_t> from;
  if (claim && claim->stream == target->stream) from = claim->version;
  StreamTiles tiles(client_, target, {is_retry});
  UpdateBuilder builder(std::make_shared<LiveWeights>(
                            *weights, schema, LiveOptions{.patch_bytes = options_.patch_bytes}),
                        tiles,
                        build_options_for(*target, claimed(*target, context.deadline), is_retry));
  while (!builder.is_done()) {
    builder.verify(add_up_alone(builder.run_pass(context), builder));
    if (!builder.overwritten().empty()) mirror_->drop_claim();
  }
  PendingWrite write = builder.finish();
  UpdateInfo& info = pulled.info;
  if (!from && tiles.found()) from = tiles.found()->manifest->version;
  info.changed_tensors = schema->names(write.changed_tensors());
  info.repaired_tensors = builder.overwritten();
  info.kind = info.repaired_tensors.empty() ? kind_of_update(from, *target, builder.loads_most())
                                            : UpdateKind::kRepair;
  info.verify_seconds += builder.computing_time().count();
  const Stopwatch writing(info.commit_seconds, context);
  // A process that was killed may have left writes that are right, but not yet on disk.
  if (!mirror_->state().claim) weights->finish();
  mirror_->patch(write, options_.threads);
  return true;
}

// What the mirror claims to hold, if its digests are still to be had.
std::optional<Position> MirrorSync::claimed(const Manifest& target, const Deadline& deadline) {
  const std::optional<Claim>& claim = mirror_->state().claim;
  if (!claim || claim->stream != target.stream) return std::nullopt;
  StreamReader& reader = client_.reader();
  std::optional<Position> position;
  catch_damage([&] {
    const ManifestPtr held = reader.manifest(claim->version, deadline);
    if (held->schema != target.schema || held->digest != claim->digest) return;
    position = {held, reader.schema(*held, deadline),
                reader.table(*held, held->data, deadline)->digests};
  });
  return position;
}

// Weights that sparsesync did not write are taken over only if they are a version that is retained.
void MirrorSync::adopt(CallContext& context) {
  StreamReader& reader = client_.reader();
  std::string digest;
  catch_damage([&] { digest = to_hex(digest_weights(*open_folder(folder_), context).digest()); });
  const std::uint64_t newest = reader.require_head(context.deadline)->version;
  for (std::uint64_t version = 0; version <= newest && !digest.empty(); ++version) {
    ManifestPtr manifest;
    catch_damage([&] { manifest = reader.manifest(version, context.deadline); });
    if (manifest && manifest->digest == digest && reader.is_retained(*manifest, context.deadline)) {
      return mirror_->adopt(files_of(*manifest, context.deadline).side_files);
    }
  }
  fail<ConflictError>(
      "{} holds {}, which sparsesync did not write and which is no version that the stream keeps. "
      "Name another folder, or remove it.",
      quote_path(folder_), quote_some(mirror_->foreign_weights()));
}

MirrorFiles MirrorSync::files_of(const Manifest& manifest, const Deadline& deadline) {
  return mirror_->unpack(client_.reader().side_files(
      manifest, [&](const std::string& name) { return mirror_->read_side_file(name); }, deadline));
}

}  // namespace sparsesync
