#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <random>
#include <string>

#include "sparsesync/weights.h"

namespace sparsesync::test {

using Random = std::mt19937_64;

struct Tensor {
  DType dtype = DType::kBF16;
  Shape shape;
  Buffer bytes;

  friend bool operator==(const Tensor&, const Tensor&) = default;
};

// Weights as plain bytes: the trivial model that the library is checked against.
class Model {
 public:
  // Four BF16 matrices "a" to "d" of `rows` by 256, an FP32 "router" and an int64 "steps".
  static Model typical(std::uint64_t seed = 0, std::int64_t rows = 64);

  // Floats are near a normal distribution, and anything else is uniform bits.
  Model& add(const std::string& name, DType dtype, const Shape& shape, Random& random);
  Tensor& operator[](const std::string& name) { return tensors_.at(name); }
  [[nodiscard]] std::map<std::string, Tensor>& tensors() { return tensors_; }

  // Moves a share of the cells to a neighbouring value, in every tensor but `frozen`.
  void train(Random& random, double share = 0.01, const std::string& frozen = "");
  // Takes the other's bits without moving its own memory.
  void copy_from(const Model& other);

  std::vector<Shard> shards();
  std::shared_ptr<Target> open() { return open_arrays(shards()); }
  void save(const std::filesystem::path& file) const;
  static Model load(const std::filesystem::path& checkpoint);

  friend bool operator==(const Model&, const Model&) = default;
  friend std::ostream& operator<<(std::ostream& out, Model model);

 private:
  std::map<std::string, Tensor> tensors_;
};

Buffer random_bytes(std::size_t count, Random& random);
void write_file(const std::filesystem::path& path, std::string_view content);
std::string read_file(const std::filesystem::path& path);

class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace sparsesync::test
