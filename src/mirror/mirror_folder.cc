#include "mirror/mirror_folder.h"

#include "base/fail.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/wire.h"
#include "checkpoint/draft_checkpoint.h"
#include "format/frame.h"
#include "mirror/journal.h"

namespace sparsesync {
namespace {

constexpr std::string_view kStateName = "state.json";
constexpr std::string_view kJournalName = "journal";
constexpr std::uint64_t kFileBytes = 5'000'000'000;

MirrorState load_state(const fs::path& path) {
  const std::optional<File> file = File::open_if_present(path);
  if (!file) return {};
  try {
    return parse_mirror_state(file->read_all(limits::kRecordBytes), quote_path(path));
  } catch (const CorruptError&) {
    return {};  // The folder then has to prove that it holds a version, as a stranger's does.
  }
}

void give_own_copy(const fs::path& path, const fs::path& drafts) {
  const std::optional<File> shared = File::open_if_present(path);
  if (!shared || !shared->has_other_links()) return;
  DraftFile draft(drafts);
  draft.file().copy_from(*shared);
  draft.replace(path);
}

}  // namespace

std::unique_ptr<Checkpoint> open_folder(const fs::path& folder, File::Mode mode) {
  auto weights = std::make_unique<Checkpoint>(folder, mode);
  choose_all_names(*weights);
  return weights;
}

MirrorState parse_mirror_state(Bytes text, std::string_view what) {
  const Json object = parse_json_object(text_of(text), what);
  const JsonFields fields(object, what);
  if (fields.number("format") != kFormatVersion) {
    fail<UnsupportedError>("{} has format version {}. Upgrade sparsesync.", what,
                           fields.number("format"));
  }
  MirrorState state;
  if (fields.has("version")) {
    state.claim = {fields.hex("stream"), fields.number("version"), fields.text("digest")};
  }
  for (const Json& entry : fields.array("files")) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    if (!is_weights_name(name) && !is_side_file_name(name)) {
      fail_damaged(what, "it lists a file that a mirror cannot hold");
    }
    state.owned.insert(name);
  }
  return state;
}

MirrorFolder::MirrorFolder(fs::path folder)
    : folder_(std::move(folder)),
      private_folder_(private_folder(folder_)),
      lock_(open_lock(folder_)) {}

File MirrorFolder::open_lock(const fs::path& folder) {
  make_folders(private_folder(folder));
  return {private_folder(folder) / "lock", File::Mode::kOpenOrCreate};
}

std::optional<Claim> MirrorFolder::recorded_claim(const fs::path& folder) {
  return load_state(private_folder(folder) / kStateName).claim;
}

bool MirrorFolder::try_lock(File::Lock lock) {
  if (!lock_.try_lock(lock)) {
    unlock();
    return false;
  }
  state_ = load_state(private_folder_ / kStateName);
  return true;
}

std::vector<std::string> MirrorFolder::foreign_weights() const {
  std::vector<std::string> names = list_weights_files(folder_);
  std::erase_if(names, [&](const std::string& name) { return state_.owned.contains(name); });
  return names;
}

std::optional<Buffer> MirrorFolder::read_side_file(const std::string& name) const {
  const std::optional<File> file = File::open_if_present(folder_ / side_file_path(name));
  if (!file || file->size() > limits::kSideFileBytes) return std::nullopt;
  return file->read_all(limits::kSideFileBytes);
}

MirrorFiles MirrorFolder::unpack(SideFiles stored) const {
  MirrorFiles files{{}, take_style_file(stored)};
  for (const auto& [name, content] : stored) {
    if (!name.starts_with(kDefaultPrefix)) files.side_files.emplace(name, content);
  }
  for (auto& [stored_name, content] : stored) {
    const std::string name =
        stored_name.substr(stored_name.starts_with(kDefaultPrefix) ? kDefaultPrefix.size() : 0);
    const bool has_room =
        state_.owned.contains(name) || !is_present(folder_ / side_file_path(name));
    if (name != stored_name && is_side_file_name(name) && has_room)
      files.side_files.emplace(name, std::move(content));
  }
  return files;
}

bool MirrorFolder::holds(const SideFiles& files) const {
  return std::all_of(files.begin(), files.end(),
                     [&](const auto& file) { return holds(file.first, file.second); });
}

std::uint64_t MirrorFolder::hash_side_files() const {
  Buffer hashes;
  for (const std::string& name : state_.owned) {
    if (is_weights_name(name)) continue;
    const std::optional<Buffer> content = read_side_file(name);
    put_fixed(hashes, content ? hash64(*content) : std::uint64_t{0});
  }
  return hash64(hashes);
}

void MirrorFolder::require_room_for(const SideFiles& files) const {
  for (const auto& [name, content] : files) {
    if (state_.owned.contains(name) || !is_present(folder_ / side_file_path(name)) ||
        holds(name, content))
      continue;
    fail<ConflictError>(
        "{} differs from the stream's, and sparsesync did not write it. Move it away.",
        quote_path(folder_ / side_file_path(name)));
  }
}

void MirrorFolder::drop_claim() {
  if (state_.claim) save({std::nullopt, state_.owned});
}

void MirrorFolder::recover() {
  sweep_drafts(private_folder_);
  const std::optional<File> journal = File::open_if_present(private_folder_ / kJournalName);
  if (!journal) return;
  const std::unique_ptr<Checkpoint> weights = state_.claim ? nullptr : open_for_patching();
  try {
    if (weights) replay_journal(journal->map(journal->size()).bytes, *weights);
  } catch (const CorruptError&) {
    // What the journal cannot finish is fetched again.
  }
  remove_file(journal->path());
  sync_folder(private_folder_);
}

void MirrorFolder::adopt(const SideFiles& files) {
  MirrorState state{std::nullopt, state_.owned};
  const Listing listing = open_folder(folder_)->listing();
  for (const std::string& name : list_weights_files(folder_)) {
    const bool is_used = std::ranges::find(listing.files, name) != listing.files.end();
    if (!is_utf8(name) || (!is_used && !name.ends_with(".json"))) {
      fail<ConflictError>("{} would go stale beside the mirror's weights. Move it away.",
                          quote_path(folder_ / name));
    }
    state.owned.insert(name);
  }
  for (const auto& [name, content] : files) {
    if (holds(name, content)) state.owned.insert(name);
  }
  save(std::move(state));
}

std::unique_ptr<Checkpoint> MirrorFolder::open_for_patching() const {
  try {
    const std::vector<std::string> names = open_folder(folder_)->listing().files;
    for (const std::string& name : names) {
      if (!state_.owned.contains(name)) return nullptr;
    }
    for (const std::string& name : names) give_own_copy(folder_ / name, private_folder_);
    return open_folder(folder_, File::Mode::kUpdate);
  } catch (const StoreError&) {
    throw;
  } catch (const Error&) {
    return nullptr;
  }
}

void MirrorFolder::patch(PendingWrite& write, int threads) {
  if (write.changed_tensors().empty()) return;
  if (write.is_undoable()) {
    DraftFile journal(private_folder_);
    write_journal(journal.file(), write.patch().on_host());
    journal.replace(private_folder_ / kJournalName);
  }
  drop_claim();
  write.write(Direction::kForward, threads);
  remove_file(private_folder_ / kJournalName);
  sync_folder(private_folder_);
}

void MirrorFolder::rebuild(ChainSource& source, const Schema& schema, const MirrorFiles& files,
                           CallContext& context) {
  // PEFT and vLLM look for an adapter in one file of that name.
  const bool is_one_file = is_adapter(files.side_files);
  FileSplit split = split_by_size(schema, is_one_file ? UINT64_MAX : kFileBytes, files.style);
  if (is_one_file) split.files[0].first = kAdapterFileName;
  DraftCheckpoint draft(std::move(split), source, schema, private_folder_, context);
  const std::vector<std::string> names = draft.split().names();
  MirrorState state{std::nullopt, state_.owned};
  state.owned.insert(names.begin(), names.end());
  save(std::move(state));
  remove_owned([&](const std::string& name) {
    return is_weights_name(name) && std::find(names.begin(), names.end(), name) == names.end();
  });
  draft.install(folder_);
}

void MirrorFolder::finish(const SideFiles& files, const Claim& claim) {
  const auto is_unwanted = [&](const std::string& name) {
    return !is_weights_name(name) && !files.contains(name);
  };
  MirrorState state{std::nullopt, state_.owned};
  for (const auto& file : files) state.owned.insert(file.first);
  if (!holds(files) || std::any_of(state.owned.begin(), state.owned.end(), is_unwanted)) {
    save(state);
    for (const auto& [name, content] : files) {
      if (!holds(name, content)) write_side_file(folder_, name, content, private_folder_);
    }
    remove_owned(is_unwanted);
    state = state_;
  }
  state.claim = claim;
  save(std::move(state));
}

void MirrorFolder::save(MirrorState state) {
  Json object = {{"format", kFormatVersion}, {"version", nullptr}, {"files", state.owned}};
  if (state.claim) {
    object["stream"] = to_hex(state.claim->stream);
    object["version"] = state.claim->version;
    object["digest"] = state.claim->digest;
  }
  replace_file(private_folder_ / kStateName, bytes_of(object.dump(2) + "\n"), private_folder_);
  state_ = std::move(state);
}

void MirrorFolder::remove_owned(const std::function<bool(const std::string&)>& is_unwanted) {
  for (const std::string& name : state_.owned) {
    if (is_unwanted(name))
      remove_file(folder_ / (is_weights_name(name) ? fs::path(name) : side_file_path(name)));
  }
  sync_folder(folder_);
  std::erase_if(state_.owned, is_unwanted);
}

}  // namespace sparsesync
