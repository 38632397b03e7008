#include <mutex>

#include "base/fail.h"
#include "base/folder.h"
#include "format/keys.h"
#include "http/url.h"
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

std::optional<std::filesystem::path> folder_of_store(const std::string& url) {
  const std::string scheme = scheme_of(url);
  if (!scheme.empty() && scheme != "file") return std::nullopt;
  const std::string path = url.substr(scheme.empty() ? 0 : scheme.size() + 3);
  if (path.empty()) fail<std::invalid_argument>("the store's path is empty");
  // Release 0.1.0 took the path as it is spelled, and a stream that it has made there stays there.
  if (scheme.empty() || is_folder(fs::path(path) / keys::kManifests)) return expand_home(path);
  const bool names_host = lower_case(path).starts_with("localhost/");
  return expand_home(without_escapes(names_host ? path.substr(path.find('/')) : path));
}

std::shared_ptr<Store> open_store(const std::string& url, const StoreOptions& options) {
  const std::string scheme = scheme_of(url).empty() ? "file" : scheme_of(url);
  const std::string normal_url = with_lower_case_scheme(url);
  if (const StoreFactory factory = find_factory(scheme)) return factory(normal_url, options);
  if (scheme == "http" || scheme == "https") return open_http_store(normal_url, options);
  if (scheme != "file" && scheme != "memory") {
    fail<UnsupportedError>(
        "no store is registered for {}. Pass a directory or an http:// or https:// URL. The Python "
        "package adds s3://, gs://, az:// and ray://.",
        quote(scheme + "://"));
  }
  if (!options.empty()) {
    fail<std::invalid_argument>("a {} store has no option {}", scheme,
                                quote(options.begin()->first));
  }
  if (scheme == "memory") return shared_memory_store(normal_url);
  return open_directory_store(folder_of_store(url).value());
}

void register_store(const std::string& scheme, StoreFactory factory) {
  const std::lock_guard lock(registry().mutex);
  std::swap(registry().factories[lower_case(scheme)], factory);
}

}  // namespace sparsesync
