#pragma once

#include <string>
#include <vector>

#include "http/client.h"
#include "sparsesync/store.h"

namespace sparsesync {

// A range of an object, gathered over as many answers as it takes. A server may ignore ranges, and
// the object may be replaced between two answers.
class HttpRange {
 public:
  explicit HttpRange(ByteRange range);

  [[nodiscard]] std::uint64_t gathered_bytes() const { return bytes_.size(); }

  // Keeps what has been gathered, as far as it lies in the new length.
  void set_length(std::uint64_t length);

  // The headers of a request for what is missing.
  std::vector<std::string> ask();
  // As HttpRequest::take.
  bool take(const HttpAnswer& answer, Bytes piece);
  // Ends an answer of status 200, 206 or 416. Returns why the range is not whole, or nothing.
  std::string conclude(const HttpAnswer& answer);

  Buffer release() { return std::move(bytes_); }

 private:
  void start_body(const HttpAnswer& answer);

  ByteRange range_;
  Buffer bytes_;
  std::string validator_;  // Names the state of the object that bytes_ came from.
  // Of the current answer.
  bool has_started_ = false;
  std::uint64_t position_ = 0;
  std::optional<std::uint64_t> object_bytes_;
  std::string complaint_;
};

}  // namespace sparsesync
