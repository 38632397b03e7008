#include "http/range.h"

#include <algorithm>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/number.h"

namespace sparsesync {
namespace {

// Servers keep offsets in signed numbers.
constexpr std::uint64_t kFarthestByte = std::uint64_t{1} << 62;
// A length from the server is believed only so far.
constexpr std::uint64_t kMostReservedBytes = 64 * limits::kMiB;

std::string validator_of(const HttpAnswer& answer) {
  const std::string tag = answer.header("ETag").value_or("");
  return tag.starts_with('"') ? tag : answer.header("Last-Modified").value_or("");
}

}  // namespace

HttpRange::HttpRange(ByteRange range) : range_{std::min(range.offset, kFarthestByte)} {
  set_length(range.length);
}

void HttpRange::set_length(std::uint64_t length) {
  range_.length = std::min(length, kFarthestByte / 2);
  if (bytes_.size() > length) bytes_.resize(length);
}

std::vector<std::string> HttpRange::ask() {
  has_started_ = false;
  complaint_.clear();
  if (validator_.empty() || bytes_.size() == range_.length) bytes_.clear();
  std::vector<std::string> headers = {
      "Accept-Encoding: identity",
      fmt::format("Range: bytes={}-{}", range_.offset + bytes_.size(),
                  range_.offset + std::max<std::uint64_t>(range_.length, 1) - 1)};
  if (!bytes_.empty()) headers.push_back("If-Range: " + validator_);
  return headers;
}

void HttpRange::start_body(const HttpAnswer& answer) {
  has_started_ = true;
  position_ = 0;
  object_bytes_ = parse_number(answer.header("Content-Length").value_or(""));
  const std::string validator = validator_of(answer);
  if (answer.status == 200 || validator != validator_) bytes_.clear();
  validator_ = validator;
  if (answer.status == 206) {
    const std::string text = answer.header("Content-Range").value_or("");
    const auto first = text.starts_with("bytes ") ? parse_number(text.substr(6, text.find('-') - 6))
                                                  : std::nullopt;
    position_ = first.value_or(UINT64_MAX);
    object_bytes_ = parse_number(text.substr(text.find('/') + 1));
    if (position_ > range_.offset + bytes_.size()) complaint_ = "it sent another range";
  }
  if (answer.header("Content-Encoding").value_or("identity") != "identity") {
    complaint_ = "it compressed the object, though it was asked not to";
  }
  bytes_.reserve(std::min({range_.length, object_bytes_.value_or(0), kMostReservedBytes}));
}

bool HttpRange::take(const HttpAnswer& answer, Bytes piece) {
  if (!has_started_) start_body(answer);
  if (!complaint_.empty()) return false;
  const std::uint64_t next = range_.offset + bytes_.size();
  const Bytes fresh = piece.subspan(std::min(piece.size(), next - std::min(next, position_)));
  const Bytes wanted = fresh.first(std::min(fresh.size(), range_.length - bytes_.size()));
  bytes_.insert(bytes_.end(), wanted.begin(), wanted.end());
  position_ += piece.size();
  return wanted.size() == fresh.size();
}

std::string HttpRange::conclude(const HttpAnswer& answer) {
  if (answer.status == 416) {
    if (bytes_.empty()) return "";
    bytes_.clear();
    return "the object shrank";
  }
  if (!has_started_ && !answer.failure.empty()) return answer.failure;
  if (!has_started_) start_body(answer);
  if (!complaint_.empty()) return complaint_;
  if (bytes_.size() == range_.length) return "";
  if (!answer.failure.empty()) return answer.failure;
  // A server may send less than it was asked for.
  return object_bytes_ > range_.offset + bytes_.size() ? "it sent only a part" : "";
}

}  // namespace sparsesync
