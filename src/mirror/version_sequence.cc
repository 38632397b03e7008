#include "mirror/version_sequence.h"

#include "base/bounds.h"
#include "base/folder.h"
#include "base/json.h"
#include "maintain/retention.h"
#include "mirror/mirror_folder.h"
#include "stream/await.h"

namespace sparsesync {

VersionSequence::VersionSequence(std::shared_ptr<Store> store, const fs::path& mirror,
                                 std::uint64_t stride, std::optional<std::uint64_t> first)
    : reader_(std::move(store)),
      place_(MirrorFolder::private_folder(mirror) / fmt::format("every-{}.json", stride)),
      stride_(stride),
      first_(first) {}

ManifestPtr VersionSequence::next(const Deadline& deadline) {
  const ManifestPtr head =
      with_retries(deadline, [&](bool) { return reader_.require_head(deadline); });
  newest_ = head->version;
  reader_.keep_only(newest_);
  const std::optional<std::uint64_t> last = last_handled(*head, deadline);

  const std::uint64_t least = last || first_ ? std::max(last ? *last + 1 : 0, first_.value_or(0))
                                             : oldest_retained(reader_, *head, deadline);
  const std::uint64_t version = divide_up(least, stride_) * stride_;
  if (version > newest_) return nullptr;
  ManifestPtr wanted = reader_.manifest(version, deadline);
  if (const std::uint64_t oldest = oldest_retained(reader_, *head, deadline); version < oldest) {
    fail<UnsupportedError>(
        "version {} was removed before it could be pulled. Have the publisher or the relay keep "
        "more. To go on without it, add --version {}.",
        version, oldest);
  }
  return wanted;
}

// A place in another history counts as none.
std::optional<std::uint64_t> VersionSequence::last_handled(const Manifest& head,
                                                           const Deadline& deadline) {
  const std::optional<File> file = File::open_if_present(place_);
  if (!file) return std::nullopt;
  const std::string what = quote_path(place_);
  const Json object = parse_json_object(text_of(file->read_all(limits::kRecordBytes)), what);
  const JsonFields fields(object, what);
  const std::uint64_t version = fields.number("version");
  if (fields.hex("stream") == head.stream &&
      (version > head.version ||
       reader_.manifest(version, deadline)->checksum == fields.hex("checksum")))
    return version;
  return std::nullopt;
}

void VersionSequence::note_handled(const Manifest& version) {
  const Json place = {{"stream", to_hex(version.stream)},
                      {"version", version.version},
                      {"checksum", to_hex(version.checksum)}};
  replace_file(place_, bytes_of(place.dump()), place_.parent_path());
}

void VersionSequence::await_change(const Deadline& deadline) {
  await_version(reader_.store(), newest_ + 1, Seconds(1), deadline);
}

}  // namespace sparsesync
