#include "base/thread_scratch.h"

#include <pthread.h>

#include <cerrno>
#include <vector>

#include "base/fail.h"

namespace sparsesync {
namespace {

class ThreadObjects {
 public:
  using List = std::vector<std::shared_ptr<void>>;

  ThreadObjects() {
    if (::pthread_key_create(&key_, [](void* list) { delete static_cast<List*>(list); }) != 0)
      fail<StoreError>("the process has used up its keys for thread-specific data.");
  }
  // Or a thread that ends after a dlclose would call into code that is gone.
  ~ThreadObjects() { ::pthread_key_delete(key_); }
  ThreadObjects(const ThreadObjects&) = delete;
  ThreadObjects& operator=(const ThreadObjects&) = delete;

  [[nodiscard]] List& of_this_thread() const {
    if (void* list = ::pthread_getspecific(key_)) return *static_cast<List*>(list);
    auto list = std::make_unique<List>();
    if (::pthread_setspecific(key_, list.get()) == ENOMEM) throw std::bad_alloc();
    return *list.release();
  }

 private:
  pthread_key_t key_{};
};

}  // namespace

void keep_until_thread_ends(std::shared_ptr<void> object) {
  static const ThreadObjects objects;
  objects.of_this_thread().push_back(std::move(object));
}

}  // namespace sparsesync
