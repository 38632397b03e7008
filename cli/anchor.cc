#include "base/fail.h"
#include "stream/anchors.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_anchor(const Arguments& arguments, Console& console) {
  Work work(arguments.threads, Deadline(console.call()));
  Courier courier(open_named_store(arguments.store, arguments), arguments.base,
                  arguments.cache_dir);
  const std::uint64_t newest = courier.reader().require_head(work.deadline)->version;
  const std::uint64_t version = arguments.version.value_or(newest);
  if (version > newest) {
    fail<NotFoundError>("there is no version {}: the newest is {}.", version, newest);
  }
  const std::uint64_t bytes =
      ensure_anchor(courier, courier.reader().manifest(version, work.deadline), work);
  console.print({{"version", version}, {"added", bytes != 0}, {"bytes", bytes}},
                bytes == 0
                    ? fmt::format("version {} has a sound anchor already", version)
                    : fmt::format("version {}: anchor added, {}", version, format_bytes(bytes)));
}

}  // namespace sparsesync::cli
