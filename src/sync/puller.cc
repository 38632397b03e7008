#include "sync/puller.h"

#include "base/fail.h"
#include "base/folder.h"
#include "delta/survey.h"
#include "stream/await.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

constexpr Seconds kLockPoll{0.02};

Claim claim_of(const Manifest& manifest) {
  return {manifest.stream, manifest.version, manifest.digest};
}

}  // namespace

Puller::Puller(std::shared_ptr<Store> store, fs::path folder, PullerOptions options)
    : folder_(std::move(folder)),
      options_(std::move(options)),
      // TMPDIR is often small, and the mirror's own file system has room for a model.
      courier_(std::move(store), options_.base, Mirror::private_folder(folder_)) {
  if (holds_stream(folder_)) {
    fail<ConflictError>("{} is a store, and cannot be a mirror. Check the arguments.",
                        quote_path(folder_));
  }
  std::error_code ignored;
  if (options_.base && (fs::equivalent(*options_.base, folder_, ignored) ||
                        fs::equivalent(folder_of(*options_.base), folder_, ignored))) {
    fail<ConflictError>(
        "the base {} lies in the mirror, where it would be patched. Leave out the base to update "
        "it in place, or name another folder.",
        quote_path(*options_.base));
  }
}

Pulled Puller::pull(std::optional<std::uint64_t> version, const Deadline& deadline,
                    const Visit& while_held, Trust trust) {
  Work work(options_.threads, deadline);
  if (lookahead_) lookahead_->settle(deadline);
  lookahead_.reset();
  const std::uint64_t bytes_before = courier_.reader().downloaded_bytes();
  Pulled pulled{await_manifest(courier_.reader(), version, deadline)};
  // Anew, in case the folder was removed, and its lock with it.
  mirror_ = std::make_unique<Mirror>(folder_);
  const Mirror::Unlocker unlocker(*mirror_);
  with_retries(deadline, [&](bool is_retry) {
    if (is_retry) pulled.manifest = await_manifest(courier_.reader(), version, deadline);
    settle(pulled, !version, is_retry, trust, work);
  });
  courier_.finish(pulled.manifest->version);
  pulled.bytes = courier_.reader().downloaded_bytes() - bytes_before;
  if (while_held) while_held(pulled);
  return pulled;
}

Mirror& Puller::lock_at(const Manifest& manifest) {
  if (mirror_->try_lock(File::Lock::kShared) && mirror_->state().claim == claim_of(manifest))
    return *mirror_;
  mirror_->unlock();
  fail<ConflictError>("the mirror {} has moved on from version {}. Prepare again.",
                      quote_path(folder_), manifest.version);
}

bool Puller::await_newer(const ManifestPtr& handled, const Deadline& deadline) {
  const ManifestPtr head = courier_.reader().require_head(deadline);
  if (!handled || head->stream != handled->stream || head->version > handled->version) return true;
  if (!lookahead_) {
    lookahead_.emplace(courier_.reader().store(), *head,
                       std::bind_front(&Fetcher::fetch_early, &courier_.fetcher()), deadline);
  }
  await_version(courier_.reader().store(), head->version + 1, Seconds(1), deadline);
  return false;
}

// Ends with the shared lock held. It never blocks on a lock: while it waits to write, another
// process may write the same version, and then hold it for long.
void Puller::settle(Pulled& pulled, bool takes_newer, bool is_retry, Trust trust, Work& work) {
  const Deadline patience = work.deadline.for_waiting();
  const auto lock = [&](File::Lock kind) {
    if (!mirror_->try_lock(kind)) return false;
    const std::optional<Claim>& claim = mirror_->state().claim;
    if (takes_newer && claim && claim->stream == pulled.manifest->stream &&
        claim->version > pulled.manifest->version) {
      pulled.manifest = courier_.reader().manifest(claim->version, work.deadline);
    }
    return true;
  };
  std::optional<Claim> written;
  std::optional<Claim> disproved;
  while (true) {
    if (lock(File::Lock::kShared)) {
      const Claim wanted = claim_of(*pulled.manifest);
      if (mirror_->state().claim == wanted && disproved != wanted) {
        if (written == wanted || trust == Trust::kClaim || verify(*pulled.manifest, work)) return;
        disproved = wanted;
      }
      mirror_->unlock();
    }
    if (lock(File::Lock::kExclusive)) {
      const std::optional<Claim> claim = mirror_->state().claim;
      if (claim && claim->stream != pulled.manifest->stream) pulled.has_changed_stream = true;
      if (claim == disproved) mirror_->drop_claim();
      update(pulled.manifest, is_retry, work);
      pulled.has_written = true;
      written = claim_of(*pulled.manifest);
      disproved.reset();
    } else {
      patience.sleep(kLockPoll * (1 + work.deadline.runtime().random() % 4),
                     "waiting for another process to release the mirror");
    }
  }
}

bool Puller::verify(const Manifest& manifest, Work& work) {
  const SideFiles files = side_files(manifest, work.deadline);
  try {
    Checkpoint weights(folder_);
    return mirror_->holds(files) && to_hex(survey(weights, work).digest()) == manifest.digest;
  } catch (const TimeoutError&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

void Puller::update(const ManifestPtr& target, bool is_retry, Work& work) {
  mirror_->recover();
  const SideFiles files = side_files(*target, work.deadline);
  if (!mirror_->foreign_weights().empty()) adopt(work);
  mirror_->require_room_for(files);
  if (!patch(target, is_retry, work)) {
    Chain chain = courier_.fetch_all(target, work);
    const std::shared_ptr<const Schema> schema = chain.schema;
    ChainSource source(std::move(chain));
    mirror_->rebuild(source, *schema, files, work);
  }
  mirror_->finish(files, claim_of(*target));
}

// False if the folder does not hold the version's names and shapes.
bool Puller::patch(const ManifestPtr& target, bool is_retry, Work& work) {
  StreamReader& reader = courier_.reader();
  const std::unique_ptr<Checkpoint> weights = mirror_->open_for_patching();
  if (!weights) mirror_->drop_claim();
  if (!weights || Layout(*weights, *reader.schema(*target, work.deadline)).differences().any()) {
    return false;
  }
  const StageOptions options{.patch_bytes = options_.patch_bytes,
                             .believed = claimed(*target, work.deadline),
                             .on_disproved = [&] { mirror_->drop_claim(); },
                             .is_retry = is_retry};
  const StagedVersion staged = stage_version(courier_, target, *weights, options, work);
  // A process that was killed may have left writes that are right, but not yet on disk.
  if (!mirror_->state().claim) weights->finish();
  mirror_->patch(*staged.staged, options_.threads);
  return true;
}

// What the mirror claims to hold, if its digests are still to be had.
std::optional<Holding> Puller::claimed(const Manifest& target, const Deadline& deadline) {
  const std::optional<Claim>& claim = mirror_->state().claim;
  if (!claim || claim->stream != target.stream) return std::nullopt;
  StreamReader& reader = courier_.reader();
  std::optional<Holding> holding;
  catch_damage([&] {
    const ManifestPtr held = reader.manifest(claim->version, deadline);
    if (held->schema != target.schema) return;
    holding = {held, reader.schema(*held, deadline),
               reader.table(*held, held->payload, deadline)->digests};
  });
  return holding;
}

// Weights that sparsesync did not write are taken over only if they are a version that is retained.
void Puller::adopt(Work& work) {
  StreamReader& reader = courier_.reader();
  std::string digest;
  catch_damage([&] {
    Checkpoint weights(folder_);
    digest = to_hex(survey(weights, work).digest());
  });
  const std::uint64_t newest = reader.require_head(work.deadline)->version;
  for (std::uint64_t version = 0; version <= newest && !digest.empty(); ++version) {
    const ManifestPtr manifest = reader.manifest(version, work.deadline);
    if (manifest->digest == digest && reader.is_retained(*manifest, work.deadline)) {
      return mirror_->adopt(side_files(*manifest, work.deadline));
    }
  }
  fail<ConflictError>(
      "{} holds {}, which sparsesync did not write and which is no version that the stream keeps. "
      "Name another folder, or remove it.",
      quote_path(folder_), quote_some(mirror_->foreign_weights()));
}

SideFiles Puller::side_files(const Manifest& manifest, const Deadline& deadline) {
  return courier_.reader().side_files(
      manifest, [&](const std::string& name) { return mirror_->read_side_file(name); }, deadline);
}

}  // namespace sparsesync
