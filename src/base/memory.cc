#include "base/memory.h"

#include <sys/mman.h>

#include <new>

namespace sparsesync {

std::shared_ptr<std::uint8_t> allocate_pages(std::uint64_t bytes) {
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  ::madvise(pages, bytes, MADV_HUGEPAGE);
  ::madvise(pages, bytes, MADV_WIPEONFORK);
  return {static_cast<std::uint8_t*>(pages), [bytes](void* start) { ::munmap(start, bytes); }};
}

void touch_pages(Bytes bytes) {
  constexpr std::size_t kPageBytes = 4096;
  const volatile std::uint8_t* first = bytes.data();
  for (std::size_t at = 0; at < bytes.size(); at += kPageBytes) static_cast<void>(first[at]);
}

}  // namespace sparsesync
