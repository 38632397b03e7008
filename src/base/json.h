#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

using Json = nlohmann::json;

// Parses an untrusted JSON object. Duplicate keys and deep nesting count as damage.
Json parse_json_object(std::string_view text, std::string_view what);

// Checked access to an untrusted object. Both arguments must outlive it.
class JsonFields {
 public:
  JsonFields(const Json& object, std::string_view what);

  [[nodiscard]] bool has(const char* key) const;  // False for null.
  [[nodiscard]] const Json& object(const char* key) const;
  [[nodiscard]] const Json& array(const char* key) const;
  [[nodiscard]] const std::string& text(const char* key) const;
  [[nodiscard]] std::uint64_t hex(const char* key) const;
  // From 0 to 2^62, so that adding a few does not overflow.
  [[nodiscard]] std::uint64_t number(const char* key) const;
  [[nodiscard]] std::vector<std::uint64_t> numbers(const char* key) const;

 private:
  [[nodiscard]] const Json& field(const char* key, Json::value_t type) const;
  [[nodiscard]] std::uint64_t checked_number(const Json& value, const char* key) const;
  [[noreturn]] void reject(const char* key) const;

  const Json& object_;
  std::string_view what_;
};

}  // namespace sparsesync
