#include "base/error_kind.h"
#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {
namespace {

struct CompactArguments : StoreArguments {
  bool follow = false;
  bool repair = false;
};

void print_compaction(const Compaction& done, Console& console) {
  const Compacted& spans = done.spans;
  std::string text = fmt::format("version {}: spans added: {}, {}", done.head->version, spans.added,
                                 format_bytes(spans.added_bytes));
  if (spans.removed != 0) text += fmt::format(", removed: {}", spans.removed);
  if (done.anchor_bytes != 0)
    text += fmt::format(", and an anchor of {}", format_bytes(done.anchor_bytes));
  console.print({{"version", done.head->version},
                 {"added", spans.added},
                 {"bytes", spans.added_bytes},
                 {"removed", spans.removed},
                 {"anchor_bytes", done.anchor_bytes}},
                text);
}

void run_compact(const CompactArguments& arguments, Console& console) {
  StreamAdmin stream = open_stream(arguments);
  CompactOptions options{.repairs = arguments.repair, .adds_anchors = arguments.follow};
  if (!arguments.follow) {
    const Compaction done = stream.compact(options, console.call());
    print_compaction(done, console);
    if (done.spans.damage) std::rethrow_exception(done.spans.damage);
    return;
  }

  ManifestPtr handled;
  console.follow([&] {
    if (handled) stream.await_newer(*handled, console.untimed());
    const Compaction done = stream.compact(options, console.call());
    if (!handled || done.spans.added + done.spans.removed + done.anchor_bytes != 0)
      print_compaction(done, console);
    if (done.spans.damage) console.warn("a span was left out: " + message_of(done.spans.damage));
    if (done.anchor_damage)
      console.warn("an anchor was left out: " + message_of(done.anchor_damage));
    handled = done.head;
    options.repairs = false;
  });
}

}  // namespace

void add_compact(Verbs& verbs) {
  const auto [verb, arguments] = verbs.add_for_store(
      "compact", "Add spans, with which workers catch up in a few hops", run_compact);
  verb.add_flag("--follow", arguments.follow,
                "Go on until stopped, and add anchors before the trainer would");
  verb.add_flag("--repair", arguments.repair,
                "First download every span, and replace those that are damaged");
  add_cache_dir(verb, arguments);
}

}  // namespace sparsesync::cli
