#include "base/compress.h"

#include <zstd.h>

#include <memory>
#include <new>

#include "base/raw.h"
#include "base/thread_scratch.h"
#include "base/wire.h"

namespace sparsesync {
namespace {

template <typename Context, auto Create, auto Free>
Context* context_of_this_thread() {
  thread_local auto& context = make_thread_scratch<std::shared_ptr<Context>>();
  if (!context) context.reset(Create(), Free);
  if (!context) throw std::bad_alloc();
  return context.get();
}

}  // namespace

Bytes compress(Bytes input, Content content, Buffer& scratch) {
  ZSTD_CCtx* context = context_of_this_thread<ZSTD_CCtx, ZSTD_createCCtx, ZSTD_freeCCtx>();
  ZSTD_CCtx_reset(context, ZSTD_reset_session_and_parameters);
  ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, content == Content::kText ? 6 : 1);
  if (content == Content::kNoise) {
    ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 6);
  }
  const std::size_t capacity = ZSTD_compressBound(input.size());
  std::uint8_t* out = room_for(scratch, capacity);
  const std::size_t size = ZSTD_compress2(context, out, capacity, input.data(), input.size());
  // With room for the worst case, only an allocation can fail.
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  return {out, size};
}

void decompress(Bytes frame, std::span<std::uint8_t> out, std::string_view what) {
  ZSTD_DCtx* context = context_of_this_thread<ZSTD_DCtx, ZSTD_createDCtx, ZSTD_freeDCtx>();
  const std::size_t size =
      ZSTD_decompressDCtx(context, out.data(), out.size(), frame.data(), frame.size());
  if (size != out.size()) fail_damaged(what, "its zstd data is invalid");
}

std::uint64_t decompressed_bytes(Bytes frame, std::string_view what) {
  const std::uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size == ZSTD_CONTENTSIZE_UNKNOWN || size == ZSTD_CONTENTSIZE_ERROR) {
    fail_damaged(what, "its zstd data declares no size");
  }
  return size;
}

}  // namespace sparsesync
