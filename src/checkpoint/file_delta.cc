#include "checkpoint/file_delta.h"

#include "base/fail.h"
#include "checkpoint/draft_checkpoint.h"
#include "checkpoint/side_files.h"
#include "delta/digests.h"
#include "model/fitted_source.h"

namespace sparsesync {
namespace {

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

// A rename would replace a device or a pipe, and whoever reads it would get nothing.
void require_replaceable(const fs::path& out) {
  std::error_code ignored;
  const fs::file_status status = fs::status(out, ignored);
  if (!fs::exists(status) || fs::is_regular_file(status)) return;
  fail<UnsupportedError>("the output {} is {}. Name a file.", quote_path(out),
                         fs::is_directory(status) ? "a folder" : "not a regular file");
}

void require_not_in(const Checkpoint& input, const fs::path& out) {
  std::vector<std::string> names = input.listing().files;
  if (input.listing().index) names.push_back(*input.listing().index);
  for (const std::string& name : names) {
    if (!is_same_file(input.listing().folder / name, out)) continue;
    fail<ConflictError>("the output {} is one of the inputs. Name another file.", quote_path(out));
  }
}

void require_no_other_weights(const fs::path& folder, const FileSplit& split) {
  const std::vector<std::string> names = split.names();
  for (const std::string& name : list_weights_files(folder)) {
    if (std::find(names.begin(), names.end(), name) != names.end()) continue;
    fail<ConflictError>("the output {} holds {}, of another checkpoint. Name another folder.",
                        quote_path(folder), quote(name));
  }
}

Chain read_chain(const std::shared_ptr<Checkpoint>& checkpoint, const fs::path& base,
                 const std::vector<fs::path>& paths, CallContext& context) {
  std::vector<std::shared_ptr<const Payloads>> deltas;
  deltas.reserve(paths.size());
  Spool spool;
  for (const fs::path& path : paths) deltas.push_back(read_delta_file(path, spool));
  for (std::size_t i = 1; i < deltas.size(); ++i) {
    if (deltas[i]->table().from == deltas[i - 1]->table().to) continue;
    fail<MismatchError>("{} does not follow {}. Pass every delta, oldest first.",
                        quote_path(paths[i]), quote_path(paths[i - 1]));
  }
  const std::string base_name = quote_path(base);
  const std::string first_name = quote_path(paths[0]);
  choose_names(*checkpoint, *deltas[0]->schema());
  auto start = std::make_shared<const LocalCopy>(checkpoint, deltas[0]->schema());
  start->map.differences().require_none(
      {first_name, base_name, "Apply it to the model that it was made from."});
  require_base(deltas[0]->table(), digest_weights(*checkpoint, context).digest(), base_name,
               first_name);
  for (std::size_t i = 1; i < deltas.size(); ++i) {
    if (*deltas[i]->schema() == *start->schema) continue;
    fail_damaged(quote_path(paths[i]), "its tensors are not those that it leads from");
  }
  return chain_of(std::move(deltas), std::move(start));
}

void write_file(const Checkpoint& base, ChainSource& source, const Schema& schema,
                const fs::path& out, CallContext& context) {
  require_replaceable(out);
  FileSplit split = base.members().size() == 1 ? split_like(base)
                                               : split_by_size(schema, UINT64_MAX, style_of(base));
  split.files[0].first = out.filename();
  split.index.reset();
  make_folders(folder_of(out));
  DraftCheckpoint(std::move(split), source, schema, folder_of(out), context)
      .install(folder_of(out));
}

void write_folder(const Checkpoint& base, ChainSource& source, const Schema& schema,
                  const fs::path& out, CallContext& context) {
  FileSplit split = split_like(base);
  const Listing& listing = base.listing();
  const bool is_in_place = is_same_file(out, listing.folder);
  if (!is_in_place) require_no_other_weights(out, split);
  const SideFiles side_files =
      listing.is_single_file || is_in_place ? SideFiles() : read_side_files(listing.folder);
  make_folders(out);
  DraftCheckpoint draft(std::move(split), source, schema, out, context);
  for (const auto& [name, content] : side_files) write_side_file(out, name, content, out);
  draft.install(out);
}

}  // namespace

FileDelta diff_files(const fs::path& old_path, const fs::path& new_path, const fs::path& out,
                     const DiffOptions& options) {
  Checkpoint old_weights(old_path);
  Checkpoint new_weights(new_path);
  require_replaceable(out);
  require_not_in(old_weights, out);
  require_not_in(new_weights, out);
  make_folders(folder_of(out));
  sweep_drafts(folder_of(out));
  DraftFile draft(folder_of(out));
  std::uint64_t written = 0;
  const Schema schema = Schema::of(old_weights.shards());
  CallContext context(options.threads, Deadline(options.call));
  FittedSource fitted(new_weights, fitting_to(old_weights, schema, Additions::kLeftOutIfIdle),
                      context);
  fitted.require_true_copies();
  const DeltaSummary summary = write_delta(old_weights, fitted.source(), options, [&](Bytes bytes) {
    draft.file().write_at(written, bytes);
    written += bytes.size();
  });
  old_weights.advance();
  draft.replace(out);
  return {summary, fitted.fit().advice(quote_path(old_path), quote_path(new_path))};
}

std::shared_ptr<const Payloads> read_delta_file(const fs::path& path, Spool& spool) {
  if (is_folder(path)) {
    fail<CorruptError>("{} is a folder, not a delta. Check the order of the arguments.",
                       quote_path(path));
  }
  return read_delta(spool.keep(File(path, File::Mode::kRead)), quote_path(path));
}

Hash128 apply_files(const fs::path& base, const std::vector<fs::path>& deltas, const fs::path& out,
                    const ApplyOptions& options) {
  CallContext context(options.threads, Deadline(options.call));
  const auto checkpoint = std::make_shared<Checkpoint>(base);
  for (const fs::path& delta : deltas) {
    if (!is_same_file(delta, out)) continue;
    fail<ConflictError>("the output {} is one of the deltas. Name another file.", quote_path(out));
  }
  Chain chain = read_chain(checkpoint, base, deltas, context);
  const std::shared_ptr<const Schema> schema = chain.schema;
  const Hash128 digest = chain.deltas.back()->table().to;
  ChainSource source(std::move(chain));
  const bool wants_folder =
      is_folder(out) || !out.has_filename() ||
      (!checkpoint->listing().is_single_file && out.extension() != ".safetensors");
  (wants_folder ? write_folder : write_file)(*checkpoint, source, *schema, out, context);
  return digest;
}

}  // namespace sparsesync
