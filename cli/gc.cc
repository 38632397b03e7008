#include "base/fail.h"
#include "stream/retention.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_gc(const Arguments& arguments, Console& console) {
  Work work(arguments.threads, Deadline(console.call()));
  Courier courier(open_named_store(arguments.store, arguments), arguments.base,
                  arguments.cache_dir);
  const Collected collected = collect_exactly(courier, arguments.keep.value(), work);
  std::string text =
      fmt::format("removed {} objects, {}", collected.objects, format_bytes(collected.bytes));
  if (collected.anchor_bytes != 0) {
    text += fmt::format(", after adding an anchor of {} at version {}",
                        format_bytes(collected.anchor_bytes), collected.oldest);
  }
  console.print({{"removed_objects", collected.objects},
                 {"removed_bytes", collected.bytes},
                 {"anchor_bytes", collected.anchor_bytes}},
                text);
}

}  // namespace sparsesync::cli
