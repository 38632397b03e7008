#include "arguments.h"

#include "base/fail.h"
#include "base/folder.h"
#include "base/number.h"
#include "checkpoint/series.h"

namespace sparsesync::cli {
namespace {

// HOST:PORT is a legal name for a folder, but is mostly a URL that lost its start.
void question_bare_address(const std::string& store) {
  const std::string_view first = std::string_view(store).substr(0, store.find('/'));
  const std::size_t colon = first.rfind(':');
  if (colon == std::string_view::npos || !parse_number(first.substr(colon + 1)) ||
      is_present(store)) {
    return;
  }
  constexpr const char* kAdvice =
      "the store looks like an address. If it is one, start it with http://";
  // Later messages would show a password.
  if (first.find(':') < first.find('@') && first.find('@') < colon)
    throw std::invalid_argument(kAdvice);
  print_error(fmt::format("warning: {}", kAdvice));
}

}  // namespace

std::string CommonArguments::locate(const std::string& checkpoint) const {
  return find_on_hub && !is_present(checkpoint) ? find_on_hub(checkpoint) : checkpoint;
}

std::shared_ptr<Store> open_named_store(const std::string& url, const StoreArguments& arguments) {
  question_bare_address(url);
  StoreOptions options;
  for (const std::string& option : arguments.store_options) {
    const std::size_t mark = option.find('=');
    options[option.substr(0, mark)] = option.substr(mark + 1);
  }
  std::shared_ptr<Store> store = open_store(url, options);
  Console::claim_signals();  // Joining a Ray cluster replaces the handlers.
  return store;
}

StreamAdmin open_stream(const StoreArguments& arguments) {
  return StreamAdmin(open_named_store(arguments.store, arguments),
                     {arguments.base, arguments.cache_dir, arguments.threads});
}

void warn_of_shell_order(const std::vector<std::string>& checkpoints, Console& console) {
  const auto late = std::adjacent_find(
      checkpoints.begin(), checkpoints.end(),
      [](const std::string& a, const std::string& b) { return is_earlier_in_series(b, a); });
  if (late == checkpoints.end()) return;
  console.warn(fmt::format("{} is taken after {}, in the order given. 'ls -v' sorts by number.",
                           quote(late[1]), quote(late[0])));
}

}  // namespace sparsesync::cli
