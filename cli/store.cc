#include "base/fail.h"
#include "verbs.h"

namespace sparsesync::cli {

std::shared_ptr<Store> open_named_store(const std::string& url, const Arguments& arguments) {
  StoreOptions options;
  for (const std::string& option : arguments.store_options) {
    const std::size_t mark = option.find('=');
    // It may be a secret that lost its name, so it is not shown.
    if (mark == std::string::npos || mark == 0) {
      fail<std::invalid_argument>("--store-option takes NAME=VALUE");
    }
    options[option.substr(0, mark)] = option.substr(mark + 1);
  }
  std::shared_ptr<Store> store = open_store(url, options);
  Console::claim_signals();  // Joining a Ray cluster replaces the handlers.
  return store;
}

}  // namespace sparsesync::cli
