#pragma once

#include <deque>

#include "base/thread_scratch.h"
#include "sparsesync/bytes.h"

namespace sparsesync {

// Scratch memory of this thread's. Unlike a thread_local buffer, it serves a function that is
// entered again before it returns, as when one source reads through another.
class LentBuffer {
 public:
  LentBuffer() : buffer_(first_free()) { ++depth; }
  ~LentBuffer() { --depth; }
  LentBuffer(const LentBuffer&) = delete;
  LentBuffer& operator=(const LentBuffer&) = delete;

  Buffer& operator*() const { return buffer_; }

 private:
  static Buffer& first_free() {
    thread_local auto& buffers = make_thread_scratch<std::deque<Buffer>>();
    return depth == buffers.size() ? buffers.emplace_back() : buffers[depth];
  }

  static inline thread_local std::size_t depth = 0;
  Buffer& buffer_;
};

}  // namespace sparsesync
