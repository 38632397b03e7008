#include "format/keys.h"

#include "base/fail.h"
#include "base/number.h"

namespace sparsesync::keys {
namespace {

constexpr std::size_t kDigits = 12;

std::optional<std::uint64_t> parse_padded(std::string_view text) {
  return text.size() == kDigits ? parse_number(text) : std::nullopt;
}

bool is_made_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

std::string prefix_of(const Attempt& attempt) {
  return fmt::format("{}-{}{}-", numbered(kData, attempt.version), attempt.is_side ? 'a' : 'v',
                     to_hex(attempt.id));
}

}  // namespace

std::string numbered(std::string_view folder, std::uint64_t number) {
  return fmt::format("{}/{:0{}}", folder, number, kDigits);
}

std::optional<std::uint64_t> number_in(std::string_view folder, std::string_view key) {
  if (key.substr(0, key.find('/')) != folder) return std::nullopt;
  return parse_padded(key.substr(key.find('/') + 1));
}

std::string meta(const MetaRef& ref) {
  return fmt::format("{}/{}", kMeta, ref.hash);
}

std::string table(const Attempt& attempt) {
  return prefix_of(attempt) + "table";
}

std::string bucket(const Attempt& attempt, std::uint64_t writer, std::uint64_t number) {
  return fmt::format("{}{}.{}", prefix_of(attempt), writer, number);
}

std::string cuts(const Attempt& attempt) {
  return bucket(attempt, UINT32_MAX, 0);
}

std::vector<std::string> buckets(const Attempt& attempt, const Table& table) {
  std::map<std::uint64_t, std::uint64_t> counts;
  std::vector<std::string> all;
  all.reserve(table.buckets.size());
  for (const BucketRef& ref : table.buckets) {
    all.push_back(bucket(attempt, ref.writer, counts[ref.writer]++));
  }
  return all;
}

std::optional<Attempt> attempt_of(std::string_view key) {
  const std::string_view name = key.substr(key.find('/') + 1);
  if (name.size() < kDigits + 18) return std::nullopt;
  const std::optional<std::uint64_t> version = parse_padded(name.substr(0, kDigits));
  const std::optional<std::uint64_t> id = parse_hex64(name.substr(kDigits + 2, 16));
  if (!version || !id) return std::nullopt;
  const Attempt attempt{*version, name[kDigits + 1] == 'a', *id};
  return key.starts_with(prefix_of(attempt)) ? std::optional(attempt) : std::nullopt;
}

bool is_in_stream(std::string_view key) {
  if (const std::optional<Attempt> attempt = attempt_of(key)) {
    return key == table(*attempt) || is_bucket(key);
  }
  const std::string hash(key.substr(key.find('/') + 1));
  return key == kIndex || key == kSpanList || version_of(key) || number_in(kEpochs, key) ||
         (key == meta({hash}) && hash.size() == 32 && is_made_of(hash, "0123456789abcdef"));
}

bool is_bucket(std::string_view key) {
  const std::optional<Attempt> attempt = attempt_of(key);
  const std::string_view rest = attempt ? key.substr(prefix_of(*attempt).size()) : "";
  const std::size_t dot = rest.find('.');
  return dot != std::string_view::npos && rest.size() <= 2 * kDigits &&
         is_made_of(rest.substr(0, dot), "0123456789") &&
         is_made_of(rest.substr(dot + 1), "0123456789");
}

std::optional<std::uint64_t> version_of(std::string_view key) {
  if (const std::optional<Attempt> attempt = attempt_of(key)) return attempt->version;
  const std::optional<std::uint64_t> version = number_in(kManifests, key);
  return version ? version : number_in(kAnchors, key);
}

}  // namespace sparsesync::keys
