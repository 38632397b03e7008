#include "follow/messages.h"

#include "base/fail.h"
#include "base/json.h"

namespace sparsesync {
namespace {

template <typename Value>
std::optional<Value> optional_field(const Json& object, const char* key) {
  std::optional<Value> value;
  read_if_present(object, key, value);
  return value;
}

}  // namespace

WorkerState state_of(std::span<const RankStatus> ranks) {
  std::vector<WorkerState> states;
  for (const RankStatus& rank : ranks) states.push_back(rank.state.value_or(WorkerState()));
  return combine_ranks(states);
}

std::string to_text(const RankRequest& request) {
  Json fields = Json::object();
  if (request.wanted) {
    fields["version"] = or_null(request.wanted->version);
    fields["digest"] = or_null(request.wanted->digest);
  }
  if (request.commits) fields["commits"] = true;
  if (request.has_follower_pause) fields["has_follower_pause"] = *request.has_follower_pause;
  if (request.is_updating) fields["is_updating"] = *request.is_updating;
  if (request.prepares_again) fields["prepares_again"] = true;
  if (request.only_looks) fields["only_looks"] = true;
  if (request.pause_seconds) fields["pause_seconds"] = *request.pause_seconds;
  if (request.failure) fields["failure"] = *request.failure;
  if (request.stride) fields["stride"] = *request.stride;
  return fields.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_text(const RankStatus& status) {
  return Json{{"holds", status.holds},
              {"prepared", status.prepared},
              {"error", status.error},
              {"error_kind", name_of(status.error_kind)},
              {"warning", status.warning},
              {"commits", status.commits},
              {"is_torn", status.is_torn},
              {"is_updating", status.is_updating},
              {"has_replicas", status.has_replicas},
              {"lacks_memory", status.lacks_memory},
              {"has_follower_pause", or_null(status.has_follower_pause)},
              {"state", or_null(status.state)},
              {"idle_verify_seconds", status.idle_verify_seconds}}
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

RankRequest parse_rank_request(const std::string& text) {
  try {
    const Json fields = object_or_null(text);
    RankRequest request{std::nullopt,
                        fields.value("commits", false),
                        optional_field<bool>(fields, "has_follower_pause"),
                        optional_field<bool>(fields, "is_updating"),
                        fields.value("prepares_again", false),
                        fields.value("only_looks", false),
                        optional_field<double>(fields, "pause_seconds"),
                        optional_field<std::string>(fields, "failure"),
                        optional_field<std::uint64_t>(fields, "stride")};
    if (fields.contains("version") || request.commits) {
      request.wanted = {optional_field<std::uint64_t>(fields, "version"),
                        optional_field<std::string>(fields, "digest")};
    }
    return request;
  } catch (const Json::exception&) {
    fail<std::invalid_argument>("{} is no request of a follower. Pass that on unchanged",
                                quote(text));
  }
}

RankStatus parse_rank_status(const std::string& text) {
  try {
    const Json fields = object_or_null(text);
    return {fields.at("holds"),
            fields.at("prepared"),
            fields.at("error"),
            kind_named(fields.at("error_kind").get<std::string>()).value_or(ErrorKind::kStore),
            fields.value("warning", ""),
            fields.at("commits"),
            fields.at("is_torn"),
            fields.at("is_updating"),
            fields.at("has_replicas"),
            fields.value("lacks_memory", false),
            optional_field<bool>(fields, "has_follower_pause"),
            optional_field<WorkerState>(fields, "state"),
            fields.value("idle_verify_seconds", 0.0)};
  } catch (const Json::exception&) {
    fail<UnsupportedError>("its plug-in gives an unknown answer. Install this release there too.");
  }
}

}  // namespace sparsesync
