#include "sparsesync/delta.h"

#include "delta/delta_file.h"
#include "delta/staged.h"
#include "delta/survey.h"

namespace sparsesync {

std::string digest(Source& weights, const DigestOptions& options) {
  require_cast_dtype(options.dtype);
  Work work(options.threads, Deadline(options.call), options.group);
  Survey found;
  work.as_team("take a digest", [&] {
    if (work.team.is_alone()) {
      found = survey(weights, work, {.dtype = options.dtype});
      return;
    }
    const std::shared_ptr<const Division> division = divide(weights, nullptr, work);
    const Schema schema = cast_schema(division->tensors, {.dtype = options.dtype});
    found = survey(weights, work, {.expected = {&schema, Casting::kFromAnyFloat}});
  });
  return to_hex(found.digest());
}

Buffer diff(Source& old_weights, Source& new_weights, const DiffOptions& options) {
  Buffer delta;
  write_delta(old_weights, new_weights, options, [&](Bytes bytes) {
    // Room to spare, so that the table at the end does not move all the buckets.
    const std::size_t needed = delta.size() + bytes.size();
    if (needed > delta.capacity()) delta.reserve(needed + needed / 2);
    put_bytes(delta, bytes);
  });
  return delta;
}

void apply(Target& weights, Bytes delta, const ApplyOptions& options) {
  Work work(options.threads, Deadline(options.call));
  const std::shared_ptr<const Payloads> payloads = read_delta({delta}, "the delta");
  const Table& table = payloads->table();
  const std::shared_ptr<const Schema>& schema = payloads->schema();
  choose_names(weights, *schema);
  weights.refresh();
  Staged staged(weights, schema, nullptr,
                {"the delta", "the weights", "Apply it to the model that it was made from."},
                std::nullopt);
  staged.require_ties_hold(table.digests);
  const std::vector<std::size_t> failed =
      staged.add(chain_of({payloads}, nullptr), staged.tensors(), work);
  require_base(table, model_digest(*schema, staged.live_digests()), "the weights", "the delta");
  if (!failed.empty()) fail_wrong_result(*schema, failed);
  staged.commit(options.threads);
}

}  // namespace sparsesync
