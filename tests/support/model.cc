#include "support/model.h"

#include <bit>
#include <fstream>
#include <sstream>

#include "base/hash.h"
#include "base/raw.h"
#include "checkpoint/checkpoint.h"
#include "sparsesync/delta.h"
#include "tensor/dtype.h"

namespace sparsesync::test {
namespace {

// Integers only, so that a seed gives the same bits everywhere.
std::uint32_t normal_f32(Random& random) {
  const std::uint64_t draw = random();
  std::int64_t sum = std::int64_t{-2} * 65535;
  for (int part = 0; part < 4; ++part)
    sum += static_cast<std::int64_t>(draw >> (16 * part) & 65535);
  return std::bit_cast<std::uint32_t>(static_cast<float>(sum) * 0x1p-21F);
}

}  // namespace

Buffer random_bytes(std::size_t count, Random& random) {
  Buffer bytes(count + 8);
  for (std::size_t i = 0; i <= count / 8; ++i) store<std::uint64_t>(bytes.data(), i, random());
  bytes.resize(count);
  return bytes;
}

Model Model::typical(std::uint64_t seed, std::int64_t rows) {
  Random random(seed);
  Model model;
  for (const char* name : {"a", "b", "c", "d"}) model.add(name, DType::kBF16, {rows, 256}, random);
  model.add("router", DType::kF32, {rows}, random).add("steps", DType::kI64, {}, random);
  return model;
}

Model& Model::add(const std::string& name, DType dtype, const Shape& shape, Random& random) {
  Buffer bytes = random_bytes(tensor_bytes(dtype, shape), random);
  for (std::size_t i = 0; dtype == DType::kF32 && i < bytes.size() / 4; ++i) {
    store(bytes.data(), i, normal_f32(random));
  }
  for (std::size_t i = 0; dtype == DType::kBF16 && i < bytes.size() / 2; ++i) {
    store(bytes.data(), i, static_cast<std::uint16_t>(normal_f32(random) >> 16));
  }
  tensors_[name] = {dtype, shape, std::move(bytes)};
  return *this;
}

void Model::train(Random& random, double share, const std::string& frozen) {
  for (auto& [name, tensor] : tensors_) {
    const std::size_t width = cell_bytes(tensor.dtype);
    const std::size_t cells = tensor.bytes.size() / width;
    const auto span = static_cast<std::size_t>(2 / share) - 1;
    for (std::size_t cell = random() % span; cell < cells && name != frozen;
         cell += 1 + random() % span) {
      tensor.bytes[cell * width] += random() % 2 == 0 ? 1 : 255;
    }
  }
}

void Model::copy_from(const Model& other) {
  for (auto& [name, tensor] : tensors_) {
    const Buffer& bytes = other.tensors_.at(name).bytes;
    std::copy(bytes.begin(), bytes.end(), tensor.bytes.begin());
  }
}

std::vector<Shard> Model::shards() {
  std::vector<Shard> all;
  all.reserve(tensors_.size());
  for (auto& [name, tensor] : tensors_) {
    all.push_back({name,
                   {tensor.bytes.data(), tensor.dtype, cell_shape(tensor.dtype, tensor.shape)},
                   tensor.shape});
  }
  return all;
}

void Model::save(const fs::path& file) const {
  std::vector<TensorSpec> specs;
  specs.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) specs.push_back({name, tensor.dtype, tensor.shape});
  const FileLayout layout = make_layout(specs);
  std::string content(text_of(layout.header));
  for (const StoredTensor& stored : layout.tensors) {
    content += text_of(tensors_.at(stored.spec.name).bytes);
  }
  write_file(file, content);
}

Model Model::load(const fs::path& checkpoint) {
  const Checkpoint files(checkpoint);
  Model model;
  for (const Checkpoint::Member& member : files.members()) {
    for (const StoredTensor& stored : member.layout.tensors) {
      const TensorSpec& spec = stored.spec;
      model.tensors_[spec.name] = {
          spec.dtype, spec.shape,
          member.file.read(stored.offset, tensor_bytes(spec.dtype, spec.shape))};
    }
  }
  return model;
}

std::ostream& operator<<(std::ostream& out, Model model) {
  for (const auto& [name, tensor] : model.tensors()) {
    out << name << "=" << to_hex(hash64(tensor.bytes)).substr(0, 4) << " ";
  }
  return out;
}

void write_file(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

std::string read_file(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

TemporaryFolder::TemporaryFolder()
    : path_(default_temporary_folder() /
            ("sparsesync-test-" + to_hex(system_runtime()->random()))) {
  fs::create_directories(path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace sparsesync::test
