// A trainer publishes a few versions while a worker follows. They share nothing but the store.

#include <sparsesync/sparsesync.h>

#include <chrono>
#include <cstdint>
#include <future>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr std::int64_t kRows = 1024;
constexpr std::int64_t kColumns = 512;
constexpr std::uint64_t kLastVersion = 3;

using Matrix = std::vector<std::uint16_t>;  // BF16 bits.

std::shared_ptr<sparsesync::Target> weights_of(Matrix& matrix) {
  const sparsesync::TensorView view{
      .data = matrix.data(), .dtype = sparsesync::DType::kBF16, .shape = {kRows, kColumns}};
  return sparsesync::open_arrays({{.name = "layer.weight", .view = view}});
}

Matrix follow(const std::string& url) {
  Matrix matrix(kRows * kColumns);
  sparsesync::Subscriber subscriber(sparsesync::open_store(url), weights_of(matrix));
  while (subscriber.version() != kLastVersion) {
    // A server would go on serving during prepare(), and pause only for commit().
    const auto update = subscriber.prepare({.wait = std::chrono::seconds(30)});
    if (!update) throw sparsesync::TimeoutError("the trainer has fallen silent");
    update->commit();
  }
  return matrix;
}

Matrix train(sparsesync::Publisher& publisher) {
  Matrix matrix(kRows * kColumns);
  for (std::size_t i = 0; i < matrix.size(); ++i) matrix[i] = 0x3C00 + i * i % 509;
  const auto weights = weights_of(matrix);
  for (std::uint64_t step = 0; step <= kLastVersion; ++step) {
    for (std::size_t i = step; i < matrix.size(); i += 100) ++matrix[i];
    const sparsesync::Report report = publisher.publish(*weights);
    std::cout << "version " << report.version << ": " << report.bytes << " bytes for "
              << report.dense_bytes << '\n';
  }
  return matrix;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "Usage: publish_and_follow NEW_FOLDER\n";
    return 2;
  }
  try {
    sparsesync::Publisher publisher(sparsesync::open_store(argv[1]));
    std::future<Matrix> worker = std::async(std::launch::async, follow, std::string(argv[1]));
    const Matrix trained = train(publisher);
    const bool is_equal = worker.get() == trained;
    std::cout << (is_equal ? "The worker holds the trainer's bits.\n" : "The worker differs.\n");
    return is_equal ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
