#include "backend/backend.h"

#include "backend/cuda/cuda_backend.h"
#include "backend/host/host_backend.h"
#include "base/bus_meter.h"

namespace sparsesync {
namespace {

// Calls run(backend, parts) for each run of neighbours that locate(part) puts in one place.
template <typename Locate, typename Run>
void for_each_run(Backend::Parts parts, Locate locate, Run run) {
  while (!parts.empty()) {
    cuda::Device* const device = locate(parts[0]);
    std::size_t count = 1;
    while (count < parts.size() &&
           (volume(parts[count].box.extent) == 0 || locate(parts[count]) == device)) {
      ++count;
    }
    if (device == nullptr) {
      HostBackend host;
      run(host, parts.first(count));
    } else {
      BusMeter::note_computing();
      cuda::CudaBackend on_device(*device);
      run(on_device, parts.first(count));
    }
    parts = parts.subspan(count);
  }
}

template <typename Result, typename Job, typename Locate>
std::vector<Result> join_runs(std::vector<Result> (Backend::*call)(const Job&, Backend::Parts,
                                                                   CallContext&),
                              const Job& job, Backend::Parts parts, CallContext& context,
                              Locate locate) {
  std::vector<Result> all;
  for_each_run(parts, locate, [&](Backend& one, Backend::Parts run) {
    const std::vector<Result> some = (one.*call)(job, run, context);
    all.insert(all.end(), some.begin(), some.end());
  });
  return all;
}

auto device_in(const Source& source) {
  return [&source](const Part& part) { return device_of(source, part.shard); };
}

}  // namespace

std::vector<Sum> read_parts(const ReadJob& job, Backend::Parts parts, CallContext& context) {
  return join_runs(&Backend::read, job, parts, context, device_in(job.source));
}

std::vector<EncodedPart> encode_parts(const EncodeJob& job, Backend::Parts parts,
                                      CallContext& context) {
  return join_runs(&Backend::encode, job, parts, context, device_in(job.weights));
}

std::vector<ReplayedPart> replay_parts(const ReplayJob& job, Backend::Parts parts,
                                       CallContext& context) {
  return join_runs(&Backend::replay, job, parts, context,
                   [&](const Part& part) { return replaying_device(job.live, part.tensor); });
}

void note_parts(const NoteJob& job, Backend::Parts parts, CallContext& context) {
  for_each_run(parts, device_in(job.after),
               [&](Backend& one, Backend::Parts run) { one.note(job, run, context); });
}

void cast_parts(const CastJob& job, Backend::Parts parts, CallContext& context) {
  for_each_run(parts, device_in(job.working),
               [&](Backend& one, Backend::Parts run) { one.cast(job, run, context); });
}

void find_peaks_of_parts(const PeakJob& job, Backend::Parts parts, CallContext& context) {
  for_each_run(parts, device_in(job.source),
               [&](Backend& one, Backend::Parts run) { one.find_peaks(job, run, context); });
}

// Shards that overlap must be written one after the other, which a device's patch is not.
cuda::Device* replaying_device(const TensorMap& live, std::size_t tensor) {
  std::optional<cuda::Device*> common;
  for (const std::size_t shard : live.shards(tensor)) {
    const ShardInfo& info = live.source().shards()[shard];
    if (volume(info.box.extent) == 0) continue;
    cuda::Device* const device = device_of(live.source(), shard);
    if (info.overlaps || common.value_or(device) != device) return nullptr;
    common = device;
  }
  return common.value_or(nullptr);
}

}  // namespace sparsesync
