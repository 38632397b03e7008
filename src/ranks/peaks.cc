#include "ranks/peaks.h"

#include "base/hash.h"

namespace sparsesync {
namespace {

void put_peaks(Buffer& out, const SharedPeaks& strip) {
  for (const std::uint16_t peak : strip.peaks) put_fixed(out, peak);
}

void take_peaks(WireReader& reader, SharedPeaks& strip) {
  const Bytes peaks = reader.bytes(2 * volume(strip.blocks.extent));
  strip.peaks.resize(peaks.size() / 2);
  for (std::size_t i = 0; i < strip.peaks.size(); ++i)
    strip.peaks[i] = load<std::uint16_t>(peaks.data(), i);
}

// For each rank, what it sent, merged.
std::vector<Buffer> answer_peaks(const std::vector<Buffer>& messages) {
  std::vector<SharedPeaks> strips;
  std::vector<std::size_t> senders;
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (WireReader reader(messages[rank], kRankMessage); !reader.at_end();) {
      SharedPeaks& strip = strips.emplace_back(SharedPeaks{std::string(text_of(reader.sized()))});
      strip.grid = {reader.fixed<std::uint32_t>(), reader.fixed<std::uint32_t>()};
      strip.blocks = take_box(reader, whole_box(strip.grid));
      take_peaks(reader, strip);
      senders.push_back(rank);
    }
  }
  merge_peaks(strips);
  std::vector<Buffer> answers(messages.size());
  for (std::size_t i = 0; i < strips.size(); ++i) put_peaks(answers[senders[i]], strips[i]);
  return answers;
}

}  // namespace

void merge_peaks_together(QuantizedSource& weights, GroupCall& call) {
  if (call.ranks.is_alone()) return;
  std::vector<Buffer> messages(static_cast<std::size_t>(call.ranks.size()));
  const auto merger_of = [ranks = messages.size()](const SharedPeaks& strip) {
    return hash64(bytes_of(strip.tensor)) % ranks;
  };
  std::vector<SharedPeaks> mine = weights.shared_peaks();
  for (const SharedPeaks& strip : mine) {
    Buffer& out = messages[merger_of(strip)];
    put_sized(out, bytes_of(strip.tensor));
    for (const std::int64_t size : strip.grid) put_fixed(out, static_cast<std::uint32_t>(size));
    put_box(out, strip.blocks);
    put_peaks(out, strip);
  }
  const std::vector<Buffer> answers =
      call.ranks.deal(answer_peaks(call.ranks.deal(std::move(messages))));
  std::vector<WireReader> readers;
  readers.reserve(answers.size());
  for (const Buffer& answer : answers) readers.emplace_back(answer, kRankMessage);
  for (SharedPeaks& strip : mine) take_peaks(readers[merger_of(strip)], strip);
  weights.set_shared_peaks(mine);
}

}  // namespace sparsesync
