#include <mutex>

#include "base/fail.h"
#include "sparsesync/store.h"
#include "store/builtin.h"

namespace sparsesync {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, StoreFactory> factories;
  std::map<std::string, std::weak_ptr<Store>> memory_stores;
};

// Never destroyed: a factory may hold objects of an interpreter that has ended by then.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

std::shared_ptr<Store> shared_memory_store(const std::string& url) {
  const std::lock_guard lock(registry().mutex);
  auto& stores = registry().memory_stores;
  std::erase_if(stores, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Store> store = stores[url].lock();
  if (!store) stores[url] = store = make_memory_store(url);
  return store;
}

StoreFactory find_factory(const std::string& scheme) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().factories.find(scheme);
  return found == registry().factories.end() ? nullptr : found->second;
}

}  // namespace

std::shared_ptr<Store> open_store(const std::string& url, const StoreOptions& options) {
  const std::size_t mark = url.find("://");
  const bool has_scheme = mark != std::string::npos && url.find('/') > mark;
  const std::string scheme = has_scheme ? url.substr(0, mark) : "file";
  if (const StoreFactory factory = find_factory(scheme)) return factory(url, options);
  if (scheme != "file" && scheme != "memory") {
    // The rest of the URL may hold a password.
    fail<UnsupportedError>("no store is registered for {}. Pass a directory.",
                           quote(scheme + "://"));
  }
  if (!options.empty()) {
    fail<std::invalid_argument>("a {} store has no option {}", scheme,
                                quote(options.begin()->first));
  }
  if (scheme == "memory") return shared_memory_store(url);
  const std::string path = has_scheme ? url.substr(mark + 3) : url;
  if (path.empty()) fail<std::invalid_argument>("the store's path is empty");
  return open_directory_store(path);
}

void register_store(const std::string& scheme, StoreFactory factory) {
  const std::lock_guard lock(registry().mutex);
  std::swap(registry().factories[scheme], factory);
}

}  // namespace sparsesync
