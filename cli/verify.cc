#include "base/fail.h"
#include "stream/audit.h"
#include "verbs.h"

namespace sparsesync::cli {

void run_verify(const Arguments& arguments, Console& console) {
  Work work(arguments.threads, Deadline(console.call()));
  Courier courier(open_named_store(arguments.store, arguments), arguments.base,
                  arguments.cache_dir);
  const Audit audit = audit_stream(courier, arguments.cache_dir, work);
  std::string text = fmt::format("versions {} to {}: {} rebuilt and verified, anchors: {}",
                                 audit.oldest, audit.newest, audit.rebuilt, audit.anchors);
  if (audit.checksummed != 0) {
    text += fmt::format("\n{} had nothing to be rebuilt from, and passed their checksums only{}",
                        audit.checksummed, arguments.base ? "" : " (see --base)");
  }
  for (const std::string& problem : audit.problems) text += "\n" + problem;
  console.print({{"ok", audit.problems.empty()},
                 {"oldest", audit.oldest},
                 {"newest", audit.newest},
                 {"rebuilt", audit.rebuilt},
                 {"checksummed", audit.checksummed},
                 {"anchors", audit.anchors},
                 {"problems", audit.problems}},
                text);
  if (audit.problems.empty()) return;
  fail<CorruptError>("the stream is damaged. The first problem of {}: {}", audit.problems.size(),
                     audit.problems[0]);
}

}  // namespace sparsesync::cli
