#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "sparsesync/bytes.h"

namespace sparsesync {

// Only makes Json a type of our own, so that what follows leaves a host's nlohmann::json alone.
template <typename Value, typename Unused>
struct JsonSerializer : nlohmann::adl_serializer<Value, Unused> {};

using Json = nlohmann::basic_json<std::map, std::vector, std::string, bool, std::int64_t,
                                  std::uint64_t, double, std::allocator, JsonSerializer>;

}  // namespace sparsesync

// The library's own allocates, in a destructor, and so ends a process that is out of memory.
template <>
void sparsesync::Json::json_value::destroy(value_t type);

namespace sparsesync {

// Parses an untrusted JSON object. Duplicate keys and deep nesting count as damage.
Json parse_json_object(std::string_view text, std::string_view what);
// The same, with null in place of an error.
Json object_or_null(std::string_view text);

template <typename Value>
Json or_null(const Value& value) {
  return value;
}
template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

// Leaves `value` as it is if the field is absent or null. Throws Json::exception for a wrong type.
template <typename Value>
void read_if_present(const Json& object, const char* key, Value& value) {
  if (object.contains(key) && !object[key].is_null()) object[key].get_to(value);
}
template <typename Value>
void read_if_present(const Json& object, const char* key, std::optional<Value>& value) {
  if (object.contains(key) && !object[key].is_null()) value = object[key].get<Value>();
}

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
