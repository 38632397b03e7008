#include "mirror/version_sequence.h"

#include "base/bounds.h"
#include "base/folder.h"
#include "base/json.h"
#include "maintain/retention.h"
#include "mirror/mirror_folder.h"
#include "stream/await.h"

namespace sparsesync {

VersionSequence::VersionSequence(std::shared_ptr<Store> store, const fs::path& mirror,
                                 std::string_view purpose, std::uint64_t stride,
                                 std::optional<std::uint64_t> first)
    : reader_(std::move(store)),
      file_(MirrorFolder::private_folder(mirror) /
            fmt::format("{}-every-{}.json", purpose, stride)),
      stride_(stride),
      first_(first) {}

ManifestPtr VersionSequence::next(const Deadline& deadline) {
  const ManifestPtr head =
      with_retries(deadline, [&](bool) { return reader_.require_head(deadline); });
  newest_ = head->version;
  reader_.keep_only(newest_);
  // At once, or retention could move the start on in silence.
  if (!place_ || place_->seen.stream != head->stream)
    save(first_ ? *first_ : oldest_retained(reader_, *head, deadline), *head);
  const std::uint64_t least =
      std::max(least_in_history(place_.value(), *head, deadline), first_.value_or(0));
  if (least > newest_) return nullptr;
  const std::uint64_t version = divide_up(least, stride_) * stride_;
  if (version > newest_) return nullptr;
  if (const std::uint64_t oldest = oldest_retained(reader_, *head, deadline); version < oldest) {
    fail<UnsupportedError>(
        "version {} was removed before it could be pulled. Have the publisher or the relay keep "
        "more. To go on without it, add --version {}.",
        version, oldest);
  }
  return reader_.manifest(version, deadline);
}

std::uint64_t VersionSequence::least_in_history(const Place& place, const Manifest& head,
                                                const Deadline& deadline) {
  const Manifest& seen = place.seen;
  if (seen.version <= head.version &&
      reader_.manifest(seen.version, deadline)->checksum == seen.checksum)
    return place.least;
  std::uint64_t least = place.least;
  for (std::uint64_t end = std::min(seen.version, head.version) + 1; end > 0; --end) {
    const ManifestPtr other = reader_.manifest(end - 1, deadline);
    const bool is_new =
        other->version == seen.version || other->epoch > seen.epoch || other->time > seen.time;
    if (!is_new) break;
    least = std::min(least, other->version);
  }
  return least;
}

std::optional<VersionSequence::Place> VersionSequence::load() const {
  const std::optional<File> file = File::open_if_present(file_);
  if (!file) return std::nullopt;
  const std::string what = quote_path(file_);
  const Json object = parse_json_object(text_of(file->read_all(limits::kRecordBytes)), what);
  const JsonFields fields(object, what);
  Place place{fields.number("least"),
              {.stream = fields.hex("stream"),
               .version = fields.number("version"),
               .epoch = fields.number("epoch"),
               .checksum = fields.hex("checksum")}};
  if (fields.has("time_ms")) place.seen.time = static_cast<double>(fields.number("time_ms")) / 1000;
  return place;
}

void VersionSequence::save(std::uint64_t least, const Manifest& seen) {
  Json fields = {{"least", least},
                 {"stream", to_hex(seen.stream)},
                 {"version", seen.version},
                 {"epoch", seen.epoch},
                 {"checksum", to_hex(seen.checksum)}};
  if (seen.time) fields["time_ms"] = std::llround(1000 * *seen.time);
  make_folders(file_.parent_path());
  replace_file(file_, bytes_of(fields.dump()), file_.parent_path());
  place_ = {least, seen};
}

void VersionSequence::await_change(const Deadline& deadline) {
  await_version(reader_.store(), newest_ + 1, Seconds(1), deadline);
}

}  // namespace sparsesync
