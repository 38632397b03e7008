#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "base/fail.h"
#include "format/cut_sums.h"
#include "format/records.h"
#include "format/table.h"
#include "sparsesync/store.h"
#include "stream/head_finder.h"

namespace sparsesync {

// For a reader of spans, whom even a server that refuses their keys must not stop.
template <typename Read>
void do_without_spans_on_failure(Read read) {
  try {
    catch_damage(read);
  } catch (const StoreError&) {
    // If the whole store is down, the next request reports it.
  }
}

// Reads and checks a stream's records, and remembers them. It needs only Store::get.
class StreamReader {
 public:
  explicit StreamReader(std::shared_ptr<Store> store) : objects_(std::move(store)) {}

  [[nodiscard]] Store& store() const { return objects_.store(); }
  [[nodiscard]] std::uint64_t downloaded_bytes() const { return objects_.downloaded_bytes(); }
  void count_download(std::uint64_t bytes) { objects_.count_download(bytes); }
  [[nodiscard]] Seconds round_trip() const { return objects_.round_trip(); }

  // The newest version, or null if there is no stream. If the location has been reused or restored,
  // the other calls answer for the new history from here on.
  ManifestPtr head(const Deadline& deadline);
  // Tells that the next version may well have come, so that head() asks for more at once.
  void expect_next(ObjectReader::Answers known = {}) { expected_ = std::move(known); }
  // Asks for that now, for expect_next(). Any thread may call this one.
  ObjectReader::Answers ask_for_next(const Manifest& head, const Deadline& deadline) {
    return objects_.ask_aside(requests_for_next(head), deadline);
  }
  // Throws NotFoundError instead.
  ManifestPtr require_head(const Deadline& deadline);
  // Tells of a version that the caller committed.
  void set_head(ManifestPtr manifest);

  // Asks side by side for what the calls below would need of some versions.
  struct Records {
    bool tables = true;
    bool cut_sums = false;
    std::vector<DataRef> spans;  // Whose tables are wanted too.
  };
  void read_ahead(const std::vector<std::uint64_t>& versions, const Records& records,
                  const Deadline& deadline);
  void read_ahead(std::uint64_t first, std::uint64_t last, const Records& records,
                  const Deadline& deadline);
  [[nodiscard]] bool knows_manifest(std::uint64_t version) const {
    return manifests_.contains(version);
  }

  // These come after head(), and throw NotFoundError or CorruptError.
  ManifestPtr manifest(std::uint64_t version, const Deadline& deadline);
  std::shared_ptr<const Schema> schema(const Manifest& manifest, const Deadline& deadline);
  // `data` is the manifest's own, or an anchor or a span that ends at its version.
  std::shared_ptr<const Table> table(const Manifest& manifest, const DataRef& data,
                                     const Deadline& deadline);
  // It also checks the version that the span starts from.
  std::shared_ptr<const Table> span_table(const DataRef& span, const Deadline& deadline);
  // Null if the version was published without a split.
  std::shared_ptr<const CutSums> cut_sums(const Manifest& manifest, const Deadline& deadline);
  FileList file_list(const Manifest& manifest, const Deadline& deadline);
  // A file that `read_local` has right is not downloaded.
  using LocalFiles = std::function<std::optional<Buffer>(const std::string& name)>;
  SideFiles side_files(const Manifest& manifest, const LocalFiles& read_local,
                       const Deadline& deadline);

  // Whether the version's own table is there. Retention removes that first.
  bool is_retained(const Manifest& manifest, const Deadline& deadline);
  // Absent also if the record is left over from another stream.
  std::optional<DataRef> side_anchor(const Manifest& manifest, const Deadline& deadline);
  std::optional<AnchorRecord> anchor_record(const Manifest& manifest, const Deadline& deadline);
  // Empty if it is absent or damaged, since it is only a hint.
  Index index(const Deadline& deadline);
  // Empty if it is absent, or left over from another stream. Throws CorruptError.
  SpanList span_list(const Manifest& any, const Deadline& deadline);
  // Asks side by side for the index, the list of spans and the version's table.
  void read_ahead_for_plan(const Manifest& target, const Deadline& deadline);

  // Forgets all but what describes this version.
  void keep_only(std::uint64_t version);

  std::optional<Buffer> get_record(const std::string& key, const Deadline& deadline);
  // Throws unless the object has the whole range. Any thread may call this one.
  Buffer get(const std::string& key, ByteRange range, const Deadline& deadline);

 private:
  Buffer get_hashed(const std::string& key, const MetaRef& ref, const Deadline& deadline);
  Buffer get_meta(const MetaRef& ref, const Deadline& deadline);

  ObjectReader objects_;
  HeadFinder heads_{objects_};
  std::optional<ObjectReader::Answers> expected_;
  std::map<std::uint64_t, ManifestPtr> manifests_;
  std::map<Attempt, std::shared_ptr<const Table>> tables_;
  std::map<Attempt, std::shared_ptr<const CutSums>> cut_sums_;
  MetaRef schema_ref_;
  std::shared_ptr<const Schema> schema_;
};

}  // namespace sparsesync
