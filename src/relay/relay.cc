#include "relay/relay.h"

#include "base/back_off.h"
#include "base/fail.h"
#include "base/threads.h"
#include "stream/objects.h"

namespace sparsesync {
namespace {

// Well within what clients and proxies wait for a first byte.
constexpr Seconds kPatience{5};
// After so long without a version, the relay checks that the location was not reused.
constexpr Seconds kQuietTime{5};
constexpr Seconds kLossInterval{0.2};
constexpr Seconds kOutagePause{0.3};
constexpr Seconds kLongestFollowerPause{2};
constexpr Seconds kLongestMaintenancePause{60};

ManifestPtr manifest_in(const HeldObject& content, std::uint64_t version, const std::string& what) {
  return std::make_shared<const Manifest>(
      parse_manifest(content.read(0, content.size()), version, what));
}

}  // namespace

Relay::Relay(const fs::path& folder, std::shared_ptr<Store> upstream, const RelayOptions& options,
             Warn warn)
    : warn_(std::move(warn)),
      cache_(folder, upstream, warn_),
      view_(std::make_shared<RelayStore>(cache_)),
      upstream_(std::move(upstream)),
      maintenance_(view_, cache_, options, warn_) {
  resume();
  follower_ = start(&Relay::follow_upstream);
  maintainer_ = start(&Relay::keep_folder);
}

void Relay::resume() {
  const std::vector<std::uint64_t> versions =
      list_numbers(cache_.local(), keys::kManifests, Deadline());
  for (auto version = versions.rbegin(); version != versions.rend() && !view_->head(); ++version) {
    const std::string key = keys::numbered(keys::kManifests, *version);
    const std::optional<HeldObject> frame = cache_.find(key);
    if (frame) view_->set_head(manifest_in(*frame, *version, describe_object(cache_.local(), key)));
  }
}

std::jthread Relay::start(void (Relay::*loop)(const Deadline&)) {
  return start_thread([this, loop](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      try {
        (this->*loop)(Deadline({.stop = stop}));
      } catch (const std::exception&) {
        // The loops let only their stop through, or a lack of memory while they handle a failure.
        if (!stop.stop_requested()) std::this_thread::sleep_for(kOutagePause);
      }
    }
  });
}

void Relay::follow_upstream(const Deadline& deadline) {
  for (FailureStreak failures(kLongestFollowerPause);;) {
    try {
      find_head(deadline);
      failures.end();
      while (take_next(deadline)) {
      }
    } catch (const std::exception& error) {
      deadline.check("following upstream");
      cache_.note_failure(error.what());
      failures.pause(deadline);
    }
  }
}

// False if no version came that follows the head.
bool Relay::take_next(const Deadline& deadline) {
  const ManifestPtr head = view_->head();
  const std::uint64_t version = head ? head->version + 1 : 0;
  const std::string key = keys::numbered(keys::kManifests, version);
  if (head && (!prefetcher_ || prefetcher_->attempt() != expected_attempt(*head))) {
    prefetcher_.emplace(cache_.upstream(), *head, *view_, upstream_.round_trip(), deadline);
  }
  cache_.upstream().wait_for(key, kQuietTime, deadline.for_waiting());
  const std::optional<HeldObject> frame = cache_.fetch_now(key, deadline);
  if (!frame) return false;
  ManifestPtr next = manifest_in(*frame, version, describe_object(cache_.upstream(), key));
  if (head && next->parent != head->checksum) {
    cache_.remove(key);
    return false;
  }
  announce(std::move(next), deadline);
  return true;
}

void Relay::find_head(const Deadline& deadline) {
  const ManifestPtr known = view_->head();
  if (known) upstream_.set_head(known);
  const ManifestPtr head = upstream_.head(deadline);
  cache_.note_contact();
  if (!std::exchange(lacks_stream_, !head) && !head) {
    warn_(fmt::format("there is no stream at {}. Waiting for one.", quote(view_->name())));
  }
  if (!head) return view_->set_head(known);
  upstream_.keep_only(head->version);
  if (known && known->checksum == head->checksum) return announce(known, deadline);
  if (known && !descends_from(*head, *known, deadline)) {
    warn_("upstream holds another history now, so the copies of the old one are removed.");
    view_->set_head(nullptr);
    cache_.clear();
  }
  if (cache_.fetch_now(keys::numbered(keys::kManifests, head->version), deadline)) {
    announce(head, deadline);
  }
}

// A store that was restored from a backup keeps its stream, and may go on differently.
bool Relay::descends_from(const Manifest& head, const Manifest& known, const Deadline& deadline) {
  if (head.stream != known.stream || head.version <= known.version) return false;
  return upstream_.manifest(known.version + 1, deadline)->parent == known.checksum;
}

void Relay::announce(ManifestPtr head, const Deadline& deadline) {
  const bool is_near = view_->offline_range().is_near(*head);
  // Workers in step need not wait for the index. The first ones to join do.
  if (view_->head()) view_->set_head(head);
  if (!is_near) view_->set_upstream_anchors(upstream_.index(deadline).anchors);
  view_->set_head(std::move(head));
}

void Relay::keep_folder(const Deadline& deadline) {
  ManifestPtr done;
  std::uint64_t losses = 0;
  for (FailureStreak failures(kLongestMaintenancePause);;) {
    view_->await_other_head(done, kLossInterval, deadline);
    if (const std::uint64_t now = cache_.losses(); std::exchange(losses, now) != now) {
      view_->forget_offline_range();
      done = nullptr;
    }
    const ManifestPtr head = view_->head();
    try {
      if (head && head != done) maintenance_.look_after(head, deadline);
      done = head;
      failures.end();
    } catch (const std::exception& error) {
      deadline.check("looking after the relay's folder");
      // The follower has told of an outage, and a try during one costs no request.
      if (cache_.is_cut_off()) {
        OfflineRange range = view_->offline_range();
        range.is_stuck = true;
        view_->set_offline_range(std::move(range));
        deadline.sleep(kOutagePause, "looking after the relay's folder");
      } else {
        if (failures.is_news(error)) warn_(error.what());
        failures.pause(deadline);
      }
    }
  }
}

Lookup Relay::open(const std::string& key, const Deadline& deadline) {
  return view_->open(key, kPatience, deadline);
}

void Relay::wait_for(const std::string& key, Seconds longest, const Deadline& deadline) {
  view_->wait_for(key, longest, deadline);
}

std::vector<WorkerState> Relay::workers() {
  WorkerState state = state_at(view_->announced());
  if (cache_.is_cut_off()) state.problem = "cannot reach its upstream";
  return {state};
}

std::vector<Metric> Relay::metrics() {
  std::vector<Metric> all = cache_.metrics();
  all.push_back({"sparsesync_anchors_built_total", "Anchors that were built here.",
                 maintenance_.anchors_built()});
  all.push_back(
      {"sparsesync_spans_built_total", "Spans that were built here.", maintenance_.spans_built()});
  if (const ManifestPtr head = view_->announced()) all.push_back(version_metric(head->version));
  if (const ManifestPtr whole = view_->offline_range().whole) {
    all.push_back({"sparsesync_whole_version",
                   "The newest version that can be served without upstream.", whole->version});
  }
  return all;
}

}  // namespace sparsesync
