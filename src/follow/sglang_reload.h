#pragma once

#include "follow/messages.h"
#include "follow/server_api.h"
#include "follow/shared_mirror.h"

namespace sparsesync {

void set_sglang_label(ServerApi& admin, const std::string& text, const Deadline& deadline);

// Answers for the ranks of an SGLang server that has no plug-in, and has them reload a mirror. The
// server's label is all that it can leave there for a later follower.
class SglangReload {
 public:
  // Both must outlive this.
  SglangReload(ServerApi& admin, SharedMirror& mirror) : admin_(admin), mirror_(mirror) {}

  // `info` is the server's /server_info. It holds the mirror until a request names no version.
  RankStatus answer(const RankRequest& request, const Json& info, const Deadline& deadline);
  // Loads the version that it holds the mirror at.
  void load(const Deadline& deadline);
  // Takes note of a label, and returns the text that the server is to show for it.
  std::string label_for(const std::string& text);
  void warn(std::string warning) { status_.warning = std::move(warning); }

 private:
  void require_same_tensors(const Json& info);
  std::vector<Json> checksums(const Deadline& deadline);

  ServerApi& admin_;
  SharedMirror& mirror_;
  SharedMirror::Hold hold_;
  RankStatus status_{.has_follower_pause = false};
  std::string label_;  // What the server shows, unless something else has happened to it.
  MetaRef checked_schema_;
  bool has_many_ranks_ = false;
  std::vector<Json> checksums_;  // Of each rank, after the last load that succeeded.
};

}  // namespace sparsesync
