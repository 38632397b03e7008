#include "maintain/compactor.h"

#include <algorithm>

#include "base/fail.h"
#include "maintain/anchors.h"
#include "maintain/span_list.h"
#include "stream/retry.h"

namespace sparsesync {
namespace {

// An object may only be late, but a follower must not try a lost one at every version.
constexpr int kBuildTries = 3;

SpanEnds ends_of(const DataRef& span) {
  return {span.from.value(), span.attempt.version};
}

}  // namespace

Compacted Compactor::update(const Manifest& head, std::uint64_t oldest, GroupCall& call) {
  const Deadline& deadline = call.deadline;
  const std::set<SpanEnds> ladder = ladder_up_to(head.version);
  if (std::exchange(stream_, head.stream) != head.stream) failures_.clear();
  std::erase_if(failures_, [&](const auto& entry) { return !ladder.contains(entry.first); });
  Compacted result;
  if (ladder.empty()) return result;
  read_list(head, deadline);
  if (!is_current(list_, reader_, deadline)) result.removed = remove_foreign(head, deadline);
  const std::shared_ptr<const Schema> schema = reader_.schema(head, deadline);
  for (const SpanEnds ends : ladder) {
    if (ends.to <= oldest || !can_start_at(ends.from, oldest) || is_listed(ends) ||
        would_be_large(ends, *schema) || failures_[ends] >= kBuildTries) {
      continue;
    }
    std::exception_ptr damage;
    try {
      damage = catch_damage([&] { build(ends, head, result, call); });
    } catch (const MismatchError&) {
      damage = std::current_exception();
    }
    client_.forget_all_but(head.version);
    if (!damage) continue;
    copy_ = {};
    ++failures_[ends];
    if (!result.damage) result.damage = damage;
  }

  // A span from version 0 stays until another has followed it, since readers may be on their way.
  std::set<std::uint64_t> base_ends;
  for (const DataRef& span : list_.spans) {
    if (span.from == 0) base_ends.insert(span.attempt.version);
  }
  const std::uint64_t first_base_end = base_ends.size() < 2 ? 0 : *std::prev(base_ends.end(), 2);
  const auto is_spare = [&](const DataRef& span) {
    const SpanEnds ends = ends_of(span);
    if (ends.to > head.version) return false;  // Of a compactor that is further on.
    return ends.to < oldest ||
           !(ladder.contains(ends) || (ends.from == 0 && ends.to >= first_base_end));
  };
  result.removed += remove_if(is_spare, head, deadline);
  return result;
}

bool Compactor::can_start_at(std::uint64_t version, std::uint64_t oldest) const {
  return version >= oldest || (version == 0 && client_.has_base()) ||
         (copy_.version && copy_.version->version == version);
}

bool Compactor::is_listed(SpanEnds ends) const {
  return std::ranges::any_of(list_.spans,
                             [&](const DataRef& span) { return ends_of(span) == ends; });
}

// Where a part of it is half an anchor already, it would save too little for its room.
bool Compactor::would_be_large(SpanEnds ends, const Schema& schema) const {
  return std::ranges::any_of(list_.spans, [&](const DataRef& span) {
    const SpanEnds part = ends_of(span);
    return part.from >= ends.from && part.to <= ends.to &&
           span.bytes > expected_anchor_bytes(schema) / 2;
  });
}

// Both versions are decoded a tile at a time as the encoder reads them, and it checks their
// digests.
void Compactor::build(SpanEnds ends, const Manifest& head, Compacted& result, GroupCall& call) {
  const Deadline& deadline = call.deadline;
  const ManifestPtr from = reader_.manifest(ends.from, deadline);
  const ManifestPtr to = reader_.manifest(ends.to, deadline);
  if (from->schema != to->schema) {
    failures_[ends] = kBuildTries;
    return;
  }
  Chain start = chain_from_copy(from, call);
  const DigestedWeights old =
      result_of(std::move(start), copy_.weights ? &copy_.weights->weights().map() : nullptr);
  const DigestedWeights weights = result_of(chain_to(to, &old, ends.from, call), &old.map());

  // A rank decodes it from its own memory if it could so decode the delta at its end.
  const std::shared_ptr<const CutSums> sums = reader_.cut_sums(*to, deadline);
  const UploadOptions options{.profile = reader_.table(*to, to->data, deadline)->profile,
                              .cuts = sums ? sums->cuts : nullptr};
  Upload upload(reader_.store(), {ends.to, true, deadline.runtime().random()}, deadline);
  DataRef span = upload.finish(encode_into(upload, weights, &old, options, call).table, deadline);
  span.from = ends.from;

  read_list(head, deadline);
  if (is_listed(ends)) return;
  list_.spans.push_back(span);
  upload.set_kept(true);
  write_list(head, deadline);
  ++result.added;
  result.added_bytes += span.bytes;
}

Chain Compactor::chain_to(const ManifestPtr& version, const DigestedWeights* live,
                          std::uint64_t live_version, CallContext& context) {
  const FetchRequest request{.target = version,
                             .tensors = reader_.schema(*version, context.deadline)->all(),
                             .live = live != nullptr ? &live->digests() : nullptr,
                             .whole_buckets = true,
                             .likely_start = live_version};
  return client_.fetch(request, context).chain;
}

// An anchor is downloaded and decoded once, into the copy, and not for each span.
Chain Compactor::chain_from_copy(const ManifestPtr& version, CallContext& context) {
  if (copy_.version && copy_.version->version <= version->version &&
      copy_.version->schema == version->schema) {
    Chain chain = chain_to(version, &copy_.weights->weights(), copy_.version->version, context);
    if (!chain.anchor) return chain;
  }
  Chain chain = chain_to(version, nullptr, 0, context);
  if (!chain.anchor) return chain;
  Chain unchanged{chain.schema, chain.digests, std::vector<Start>(chain.schema->size())};
  copy_ = {};
  copy_ = {version, std::make_unique<ScratchWeights>(std::move(chain), folder_, context)};
  return unchanged;
}

// A list that stays damaged is begun again.
void Compactor::read_list(const Manifest& head, const Deadline& deadline) {
  list_ = {};
  catch_damage([&] {
    list_ = with_retries(deadline, [&](bool) { return reader_.span_list(head, deadline); });
  });
}

// Of two compactors that write at once, one loses an entry. That span is built again.
void Compactor::write_list(const Manifest& head, const Deadline& deadline) {
  list_.stream = head.stream;
  if (std::ranges::none_of(
          list_.spans, [&](const DataRef& span) { return span.attempt.version > head.version; })) {
    list_.version = head.version;
    list_.checksum = head.checksum;
  }
  reader_.store().put(keys::kSpanList, make_record(list_), deadline.for_waiting());
}

std::uint64_t Compactor::remove_if(const std::function<bool(const DataRef&)>& is_spare,
                                   const Manifest& head, const Deadline& deadline) {
  std::set<Attempt> spare;
  for (const DataRef& span : list_.spans) {
    if (is_spare(span)) spare.insert(span.attempt);
  }
  if (spare.empty()) return 0;

  std::set<std::string> objects;
  const std::exception_ptr lost_table = catch_damage([&] {
    for (const DataRef& span : list_.spans) {
      if (!spare.contains(span.attempt)) continue;
      objects.insert(keys::table(span.attempt));
      for (const std::string& key :
           keys::buckets(span.attempt, *reader_.span_table(span, deadline)))
        objects.insert(key);
    }
  });
  // The listing grows with the history, so it is the last resort.
  if (lost_table) {
    for (const ObjectInfo& object : reader_.store().list(keys::kData, deadline.for_waiting())) {
      const std::optional<Attempt> attempt = keys::attempt_of(object.key);
      if (attempt && spare.contains(*attempt)) objects.insert(object.key);
    }
  }
  read_list(head, deadline);
  std::erase_if(list_.spans, [&](const DataRef& span) { return spare.contains(span.attempt); });
  write_list(head, deadline);
  for (const std::string& key : objects) {
    deadline.check("removing old spans");
    reader_.store().remove(key, deadline.for_waiting());
  }
  return spare.size();
}

// After a restore, the spans up to where the two histories part are still good.
std::uint64_t Compactor::remove_foreign(const Manifest& head, const Deadline& deadline) {
  const auto is_foreign = [&](const DataRef& span) {
    return span.attempt.version > head.version ||
           catch_damage([&] { reader_.span_table(span, deadline); });
  };
  const std::uint64_t removed = remove_if(is_foreign, head, deadline);
  if (removed == 0) write_list(head, deadline);
  return removed;
}

std::uint64_t Compactor::remove_damaged(const Manifest& head, const Deadline& deadline) {
  read_list(head, deadline);
  const auto is_damaged = [&](const DataRef& span) {
    return catch_damage([&] { download_span(client_, span, deadline); }) != nullptr;
  };
  return remove_if(is_damaged, head, deadline);
}

}  // namespace sparsesync
