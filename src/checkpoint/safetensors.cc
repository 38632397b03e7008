#include "checkpoint/safetensors.h"

#include <algorithm>
#include <tuple>

#include "base/bounds.h"
#include "base/fail.h"
#include "base/json.h"
#include "base/wire.h"
#include "format/frame.h"
#include "tensor/dtype.h"

namespace sparsesync {
namespace {

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kSniffedBytes = 64;

void refuse_other_kinds(Bytes start, std::string_view what) {
  const std::string_view text = text_of(start);
  if (text.starts_with("version https://git-lfs")) {
    fail<UnsupportedError>("{} is a Git LFS pointer, not the weights. Run 'git lfs pull'.", what);
  }
  if (text.starts_with("PK\x03\x04") || (text.size() > 1 && start[0] == 0x80 && start[1] <= 5)) {
    fail<UnsupportedError>(
        "{} is a pickle file from torch.save, which is never loaded. Save it as safetensors.",
        what);
  }
  if (text.starts_with("GGUF")) {
    fail<UnsupportedError>("{} is a GGUF file. Use the model's safetensors checkpoint.", what);
  }
  if (starts_with_frame(start, FrameKind::kSchema)) {
    fail<CorruptError>("{} is a delta, not a checkpoint. Check the order of the arguments.", what);
  }
}

std::uint64_t bytes_of_tensor(const StoredTensor& tensor) {
  return tensor_bytes(tensor.spec.dtype, tensor.spec.shape);
}

StoredTensor parse_entry(const std::string& name, const Json& entry, std::string_view what) {
  const JsonFields fields(entry, what);
  const std::optional<DType> dtype = parse_dtype(fields.text("dtype"));
  if (!dtype) {
    fail<UnsupportedError>("tensor {} in {} has the unknown dtype {}. Upgrade sparsesync.",
                           quote(name), what, quote(fields.text("dtype")));
  }
  const std::vector<std::uint64_t> sizes = fields.numbers("shape");
  StoredTensor tensor{{name, *dtype, Shape(sizes.begin(), sizes.end())}};
  require_valid_tensor(name, *dtype, tensor.spec.shape);
  const std::vector<std::uint64_t> range = fields.numbers("data_offsets");
  if (range.size() != 2 || range[0] + bytes_of_tensor(tensor) != range[1]) {
    fail_damaged(what, fmt::format("the offsets of tensor {} do not fit its shape", quote(name)));
  }
  tensor.offset = range[0];
  return tensor;
}

HeaderMetadata parse_metadata(const Json& entries) {
  HeaderMetadata metadata;
  if (!entries.is_object()) return metadata;
  for (const auto& entry : entries.items()) {
    const bool is_usual = entry.key() == "format" && entry.value() == "pt";
    if (entry.value().is_string() && !is_usual) metadata.emplace(entry.key(), entry.value());
  }
  return metadata;
}

FileLayout parse_layout(Buffer header, std::uint64_t file_bytes, std::string_view what) {
  FileLayout layout{std::move(header), {}, file_bytes};
  const Json entries = parse_json_object(text_of(layout.header).substr(kLengthBytes), what);
  for (const auto& entry : entries.items()) {
    if (entry.key() == "__metadata__") {
      layout.metadata = parse_metadata(entry.value());
      continue;
    }
    layout.tensors.push_back(parse_entry(entry.key(), entry.value(), what));
    layout.tensors.back().offset += layout.header.size();
  }
  std::stable_sort(layout.tensors.begin(), layout.tensors.end(), [](const auto& a, const auto& b) {
    return std::tuple(a.offset, bytes_of_tensor(a)) < std::tuple(b.offset, bytes_of_tensor(b));
  });
  std::uint64_t end = layout.header.size();
  for (const StoredTensor& tensor : layout.tensors) {
    if (tensor.offset != end) {
      fail_damaged(what, fmt::format("tensor {} leaves a hole or overlaps another",
                                     quote(tensor.spec.name)));
    }
    end += bytes_of_tensor(tensor);
  }
  if (end != file_bytes) {
    fail_damaged(what, fmt::format("it {}: it has {} bytes where its header needs {}",
                                   end > file_bytes ? "is cut short" : "has extra bytes at its end",
                                   file_bytes, end));
  }
  return layout;
}

}  // namespace

FileLayout read_layout(const File& file) {
  const std::string what = quote_path(file.path());
  const std::uint64_t file_bytes = file.size();
  const Buffer start = file.read(0, std::min<std::uint64_t>(file_bytes, kSniffedBytes));
  const std::size_t brace = text_of(start).find_first_not_of(" \t\r\n", kLengthBytes);
  if (start.size() <= kLengthBytes || (brace != std::string_view::npos && start[brace] != '{')) {
    refuse_other_kinds(start, what);
    fail<CorruptError>("{} is {}. Check the path, or copy the file again.", what,
                       start.empty() ? "empty" : "not a safetensors file");
  }
  const auto length = load<std::uint64_t>(start.data());
  if (length > file_bytes - kLengthBytes) {
    refuse_other_kinds(start, what);
    fail_damaged(what, fmt::format("its header claims {} bytes, but it is cut short", length));
  }
  if (length > limits::kHeaderBytes) {
    fail<UnsupportedError>("the header of {} has {} bytes, above the limit of {}. Split the file.",
                           what, length, limits::kHeaderBytes);
  }
  return parse_layout(file.read(0, kLengthBytes + length), file_bytes, what);
}

FileLayout make_layout(std::vector<TensorSpec> tensors, const HeaderMetadata& metadata) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const TensorSpec& a, const TensorSpec& b) {
    return cell_bytes(a.dtype) > cell_bytes(b.dtype);
  });
  // Older releases of transformers refuse a file without this.
  Json entries = {{"__metadata__", {{"format", "pt"}}}};
  entries["__metadata__"].update(Json(metadata));
  FileLayout layout;
  for (TensorSpec& spec : tensors) {
    const std::uint64_t first = layout.file_bytes;
    layout.file_bytes += tensor_bytes(spec.dtype, spec.shape);
    entries[spec.name] = {{"dtype", dtype_name(spec.dtype)},
                          {"shape", spec.shape},
                          {"data_offsets", {first, layout.file_bytes}}};
    layout.tensors.push_back({std::move(spec), first});
  }
  std::string text = entries.dump();
  text.resize(divide_up(text.size(), kLengthBytes) * kLengthBytes, ' ');
  if (text.size() > limits::kHeaderBytes) {
    fail<UnsupportedError>("{} tensors do not fit in one safetensors header. Write a folder.",
                           layout.tensors.size());
  }
  put_fixed<std::uint64_t>(layout.header, text.size());
  put_bytes(layout.header, bytes_of(text));
  for (StoredTensor& tensor : layout.tensors) tensor.offset += layout.header.size();
  layout.file_bytes += layout.header.size();
  return layout;
}

}  // namespace sparsesync
