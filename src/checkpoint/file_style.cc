#include "checkpoint/file_style.h"

#include "base/json.h"
#include "base/raw.h"
#include "base/wire.h"

namespace sparsesync {

FileStyle style_of(const Checkpoint& checkpoint) {
  FileStyle style;
  const std::string_view stem = kDiffusersFileName.substr(0, kDiffusersFileName.find('.'));
  for (const std::string& name : checkpoint.listing().files) {
    if (name.starts_with(stem)) style.file_name = kDiffusersFileName;
  }
  for (const Checkpoint::Member& member : checkpoint.members()) {
    style.metadata.insert(member.layout.metadata.begin(), member.layout.metadata.end());
  }
  return style;
}

void add_style_file(const FileStyle& style, SideFiles& files) {
  files.erase(kStyleFileName);
  if (style == FileStyle()) return;
  const std::string text = Json{{"file", style.file_name}, {"metadata", style.metadata}}.dump();
  files[kStyleFileName].assign(text.begin(), text.end());
}

FileStyle take_style_file(SideFiles& files) {
  const auto file = files.extract(kStyleFileName);
  if (!file) return {};
  const Json object = parse_json_object(text_of(file.mapped()), kStyleFileName);
  const JsonFields fields(object, kStyleFileName);
  FileStyle style{fields.text("file")};
  if (!is_weights_name(style.file_name) || style.file_name.ends_with(".json")) {
    fail_damaged(kStyleFileName, "it names a file that a mirror cannot hold");
  }
  for (const auto& entry : fields.object("metadata").items()) {
    style.metadata[entry.key()] =
        JsonFields(object["metadata"], kStyleFileName).text(entry.key().c_str());
  }
  return style;
}

}  // namespace sparsesync
