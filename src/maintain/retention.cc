#include "maintain/retention.h"

#include <algorithm>
#include <numeric>
#include "base/fail.h"
#include "maintain/anchors.h"
#include "stream/objects.h"
#include "stream/retry.h"
#include "stream/upload.h"

namespace sparsesync {
namespace {

std::uint64_t oldest_to_keep(const Manifest& head, std::uint64_t keep) {
  return head.version - std::min(head.version, keep - 1);
}

// A manifest that is damaged says nothing, and then nothing older is known to be spare.
std::uint64_t root_of(StreamReader& reader, const Manifest& head, std::uint64_t version,
                      const Deadline& deadline) {
  if (head.root <= version) return head.root;
  std::uint64_t root = 0;
  catch_damage([&] { root = reader.manifest(version, deadline)->root; });
  return root;
}

class Collector {
 public:
  Collector(StreamClient& client, const Manifest& head, KnownAnchors& known,
            const Deadline& deadline)
      : client_(client),
        reader_(client.reader()),
        head_(head),
        known_(known),
        deadline_(deadline),
        anchors_(list_numbers(reader_.store(), keys::kAnchors, deadline)) {
    for (ObjectInfo& object : reader_.store().list(keys::kData, deadline.for_waiting())) {
      const std::optional<Attempt> attempt = keys::attempt_of(object.key);
      if (attempt) objects_[*attempt].emplace(std::move(object.key), object.bytes);
    }
  }

  Collected run(std::uint64_t keep) {
    result_.oldest = newest_anchor_up_to(oldest_to_keep(head_, keep));
    remove_older();
    remove_orphans();
    return result_;
  }

 private:
  std::uint64_t newest_anchor_up_to(std::uint64_t limit) {
    const std::uint64_t root = root_of(reader_, head_, limit, deadline_);
    for (auto version = anchors_.rbegin(); version != anchors_.rend(); ++version) {
      if (*version >= root && *version <= limit && has_whole_anchor(*version, true))
        return *version;
    }
    return has_whole_anchor(root, false) ? root : 0;
  }

  bool has_whole_anchor(std::uint64_t version, bool is_side) {
    ManifestPtr manifest;
    std::optional<DataRef> anchor;
    bool is_whole = false;
    catch_damage([&] {
      manifest = reader_.manifest(version, deadline_);
      if (is_side) {
        anchor = reader_.side_anchor(*manifest, deadline_);
      } else if (manifest->kind == VersionKind::kAnchor) {
        anchor = manifest->data;
      }
      is_whole = anchor && is_listed(*manifest, *anchor);
    });
    // With nothing older left, nothing is lost by trusting it.
    if (!is_whole || objects_.begin()->first.version >= version) return is_whole;
    if (!known_.contains(version))
      known_[version] = is_sound(client_, *manifest, anchor.value(), deadline_);
    return known_[version];
  }

  bool is_listed(const Manifest& manifest, const DataRef& anchor) {
    if (!is_listed(anchor.attempt, keys::table(anchor.attempt), anchor.table_bytes)) return false;
    const std::shared_ptr<const Table> table = reader_.table(manifest, anchor, deadline_);
    const std::vector<std::string> buckets = keys::buckets(anchor.attempt, *table);
    for (std::size_t i = 0; i < buckets.size(); ++i) {
      if (!is_listed(anchor.attempt, buckets[i], table->buckets[i].bytes)) return false;
    }
    return true;
  }

  [[nodiscard]] bool is_listed(const Attempt& attempt, const std::string& key,
                               std::uint64_t bytes) const {
    const auto objects = objects_.find(attempt);
    if (objects == objects_.end()) return false;
    const auto object = objects->second.find(key);
    return object != objects->second.end() && object->second == bytes;
  }

  // Records, then tables, then buckets: whatever a reader can find is whole, and the versions that
  // are gone are always the oldest.
  void remove_older() {
    for (const std::uint64_t version : anchors_) {
      if (version < result_.oldest) remove(keys::numbered(keys::kAnchors, version), 0);
    }
    const auto end = objects_.lower_bound({result_.oldest});
    for (auto entry = objects_.begin(); entry != end; ++entry) {
      const auto table = entry->second.extract(keys::table(entry->first));
      if (table) remove(table.key(), table.mapped());
    }
    for (auto entry = objects_.begin(); entry != end; ++entry) remove_all(entry->second);
    objects_.erase(objects_.begin(), end);
  }

  // An upload is an orphan once its version's manifest names another. A lone one is committed or
  // under way. An unfinished anchor waits for its version to go: it may be about to replace a
  // damaged one.
  void remove_orphans() {
    std::map<std::uint64_t, int> rivals;
    for (const auto& entry : objects_) rivals[entry.first.version] += entry.first.is_side ? 0 : 1;
    for (const auto& [attempt, objects] : objects_) {
      if (attempt.version > head_.version) break;
      if (attempt.is_side || rivals[attempt.version] == 1) continue;
      ManifestPtr manifest;
      catch_damage(
          [&, version = attempt.version] { manifest = reader_.manifest(version, deadline_); });
      if (manifest && manifest->data.attempt != attempt) remove_all(objects);
    }
  }

  void remove_all(const std::map<std::string, std::uint64_t>& objects) {
    for (const auto& [key, bytes] : objects) remove(key, bytes);
  }

  void remove(const std::string& key, std::uint64_t bytes) {
    deadline_.check("removing old versions");
    reader_.store().remove(key, deadline_.for_waiting());
    ++result_.objects;
    result_.bytes += bytes;
  }

  StreamClient& client_;
  StreamReader& reader_;
  const Manifest& head_;
  KnownAnchors& known_;
  const Deadline& deadline_;
  std::vector<std::uint64_t> anchors_;
  std::map<Attempt, std::map<std::string, std::uint64_t>> objects_;
  Collected result_;
};

}  // namespace

Collected collect(StreamClient& client, const Manifest& head, std::uint64_t keep,
                  KnownAnchors& known, const Deadline& deadline) {
  const Collected collected = Collector(client, head, known, deadline).run(keep);
  known.erase(known.begin(), known.lower_bound(collected.oldest));
  return collected;
}

std::uint64_t newest_start_to_keep(StreamReader& reader, const Manifest& head, const Index& index,
                                   std::uint64_t keep, const Deadline& deadline) {
  const std::uint64_t limit = oldest_to_keep(head, keep);
  const auto after = std::ranges::upper_bound(index.anchors, limit);
  return std::max(root_of(reader, head, limit, deadline),
                  after == index.anchors.begin() ? 0 : after[-1]);
}

std::uint64_t oldest_retained(StreamReader& reader, const Manifest& head,
                              const Deadline& deadline) {
  std::uint64_t low = 0;
  for (std::uint64_t high = head.version, next = 0; low < high; next = std::midpoint(low, high)) {
    bool is_retained = true;
    catch_damage(
        [&] { is_retained = reader.is_retained(*reader.manifest(next, deadline), deadline); });
    if (is_retained) {
      high = next;
    } else {
      low = next + 1;
    }
  }
  return low;
}

Collected collect_exactly(StreamClient& client, std::uint64_t keep, GroupCall& call) {
  require_valid_keep(keep);
  StreamReader& reader = client.reader();
  const Deadline& deadline = call.deadline;
  const ManifestPtr head =
      with_retries(deadline, [&](bool) { return reader.require_head(deadline); });
  // On a full disk, only this makes room for the anchor.
  KnownAnchors known;
  Collected collected = collect(client, *head, keep, known, deadline);
  const ManifestPtr oldest = reader.manifest(oldest_to_keep(*head, keep), deadline);
  bool has_older = oldest->version > collected.oldest;
  catch_damage([&] {
    has_older =
        has_older && reader.is_retained(*reader.manifest(oldest->version - 1, deadline), deadline);
  });
  if (has_older) {
    collected.anchor_bytes = ensure_anchor(client, oldest, call);
    known[oldest->version] = true;
    const Collected more = collect(client, *head, keep, known, deadline);
    collected.oldest = more.oldest;
    collected.objects += more.objects;
    collected.bytes += more.bytes;
  }
  write_index(reader.store(), head->version, deadline);
  return collected;
}

}  // namespace sparsesync
