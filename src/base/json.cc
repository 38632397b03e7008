#include "base/json.h"

#include <unordered_set>
#include <vector>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/hash.h"
#include "base/wire.h"

namespace sparsesync {
namespace {

// A pass of its own, because the parser's callback takes quadratic time on large objects.
class StrictnessCheck final : public nlohmann::json_sax<Json> {
 public:
  explicit StrictnessCheck(std::string_view what) : what_(what) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    if (!keys_.back().insert(key).second) {
      fail_damaged(what_, fmt::format("the key {} appears twice", quote(key)));
    }
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    fail_damaged(what_, fmt::format("its JSON is invalid at byte {}", position));
  }

 private:
  bool enter() {
    if (keys_.size() >= limits::kJsonDepth) fail_damaged(what_, "its JSON is nested too deeply");
    keys_.emplace_back();
    return true;
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view what_;
  std::vector<std::unordered_set<std::string>> keys_;
};

}  // namespace

Json parse_json_object(std::string_view text, std::string_view what) {
  StrictnessCheck check(what);
  Json::sax_parse(text, &check);
  Json value = Json::parse(text);
  if (!value.is_object()) fail_damaged(what, "it is not a JSON object");
  return value;
}

Json object_or_null(std::string_view text) {
  Json object;
  catch_damage([&] { object = parse_json_object(text, "JSON"); });
  return object;
}

JsonFields::JsonFields(const Json& object, std::string_view what) : object_(object), what_(what) {
  if (!object.is_object()) fail_damaged(what, "an entry is not a JSON object");
}

bool JsonFields::has(const char* key) const {
  const auto found = object_.find(key);
  return found != object_.end() && !found->is_null();
}

const Json& JsonFields::object(const char* key) const {
  return field(key, Json::value_t::object);
}

const Json& JsonFields::array(const char* key) const {
  return field(key, Json::value_t::array);
}

const std::string& JsonFields::text(const char* key) const {
  return field(key, Json::value_t::string).get_ref<const std::string&>();
}

std::uint64_t JsonFields::hex(const char* key) const {
  const std::optional<std::uint64_t> value = parse_hex64(text(key));
  if (!value) reject(key);
  return *value;
}

std::uint64_t JsonFields::number(const char* key) const {
  return checked_number(field(key, Json::value_t::number_unsigned), key);
}

std::vector<std::uint64_t> JsonFields::numbers(const char* key) const {
  std::vector<std::uint64_t> values;
  for (const Json& value : array(key)) values.push_back(checked_number(value, key));
  return values;
}

const Json& JsonFields::field(const char* key, Json::value_t type) const {
  const auto found = object_.find(key);
  if (found == object_.end() || found->type() != type) reject(key);
  return *found;
}

std::uint64_t JsonFields::checked_number(const Json& value, const char* key) const {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > std::uint64_t{1} << 62) {
    reject(key);
  }
  return value.get<std::uint64_t>();
}

void JsonFields::reject(const char* key) const {
  fail_damaged(what_, fmt::format("the field '{}' is missing or invalid", key));
}

}  // namespace sparsesync

// It recurses, and parse_json_object bounds the depth.
template <>
void sparsesync::Json::json_value::destroy(value_t type) {
  if (type == value_t::object) delete object;
  if (type == value_t::array) delete array;
  if (type == value_t::string) delete string;
  if (type == value_t::binary) delete binary;
}
