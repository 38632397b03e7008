#include "backend/cuda/compiler.h"

#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "backend/cuda/library.h"
#include "base/bounds.h"
#include "base/folder.h"
#include "base/hash.h"
#include "base/raw.h"
#include "base/wire.h"

namespace sparsesync::cuda {
namespace {

constexpr int kOldestCuda = 12;
constexpr std::string_view kStandardFile = "backend/cuda/kernels/standard.h";
constexpr std::array kStandardHeaders = {"algorithm", "array",   "bit",
                                         "cstddef",   "cstdint", "type_traits"};

struct Nvrtc {
  using Program = void*;
  using Texts = const char* const*;

  void* library;
  Symbol<int(int*, int*)> version{library, "nvrtcVersion"};
  Symbol<const char*(int)> describe_error{library, "nvrtcGetErrorString"};
  Symbol<int(Program*, const char*, const char*, int, Texts, Texts)> create{library,
                                                                            "nvrtcCreateProgram"};
  Symbol<int(Program*)> destroy{library, "nvrtcDestroyProgram"};
  Symbol<int(Program, int, Texts)> compile{library, "nvrtcCompileProgram"};
  Symbol<int(Program, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Symbol<int(Program, char*)> get_log{library, "nvrtcGetProgramLog"};
  Symbol<int(Program, std::size_t*)> image_size{library, "nvrtcGetCUBINSize"};
  Symbol<int(Program, void*)> get_image{library, "nvrtcGetCUBIN"};

  [[nodiscard]] std::string release() const {
    int major = 0;
    int minor = 0;
    version(&major, &minor);
    return fmt::format("{}.{}", major, minor);
  }

  // NVRTC opens its second library by name alone, and wheels put that where no search finds it.
  void load_builtins() const {
    Dl_info found{};
    if (::dladdr(reinterpret_cast<void*>(version.function), &found) == 0) return;
    const fs::path folder = fs::path(found.dli_fname).parent_path();
    ::dlopen((folder / ("libnvrtc-builtins.so." + release())).c_str(), RTLD_NOW);
  }
};

Nvrtc open_nvrtc(int cuda_major) {
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (int major = cuda_major; major >= kOldestCuda; --major) {
      const std::string name = fmt::format("libnvrtc.so.{}", major);
      if (void* library = ::dlopen(name.c_str(), RTLD_NOW | only_if_loaded)) return {library};
    }
  }
  if (cuda_major < kOldestCuda) {
    fail<UnsupportedError>("the driver is for CUDA {}, and {} or later is needed", cuda_major,
                           kOldestCuda);
  }
  fail<UnsupportedError>(
      "CUDA's compiler library is missing: no libnvrtc.so.{} is on the library path", cuda_major);
}

std::optional<fs::path> cache_folder() {
  const char* cache = ::secure_getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return fs::path(cache) / "sparsesync";
  const char* home = ::secure_getenv("HOME");
  if (home != nullptr && *home == '/') return fs::path(home) / ".cache/sparsesync";
  return std::nullopt;
}

std::string cache_name(int architecture, const Nvrtc& nvrtc) {
  Buffer all;
  for (const SourceFile& file : kernel_sources()) put_sized(all, bytes_of(file.text));
  return fmt::format("kernels-sm_{}-nvrtc-{}-{}", architecture, nvrtc.release(),
                     to_hex(hash128(all)));
}

// A file is an image and then its checksum. The result is empty unless the file is sound.
Buffer read_cached(const fs::path& path) {
  try {
    Buffer image = File(path, File::Mode::kRead).read_all(64 * limits::kMiB);
    if (image.size() < sizeof(std::uint64_t)) return {};
    const auto checksum = load<std::uint64_t>(&*(image.end() - sizeof(std::uint64_t)));
    image.resize(image.size() - sizeof(checksum));
    return checksum == hash64(image) ? image : Buffer();
  } catch (const Error&) {
    return {};
  }
}

void write_cached(const fs::path& path, Buffer image) {
  put_fixed(image, hash64(image));
  try {
    make_folders(path.parent_path());
    replace_file(path, image, path.parent_path());
  } catch (const Error&) {
    // A home that cannot be written costs only time, at the next start.
  }
}

}  // namespace

CompiledKernels compile_kernels(int architecture, int cuda_major) {
  const Nvrtc nvrtc = open_nvrtc(cuda_major);
  nvrtc.load_builtins();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const SourceFile& file : kernel_sources()) {
    if (file.name == kStandardFile) {
      names.insert(names.end(), kStandardHeaders.begin(), kStandardHeaders.end());
    } else {
      names.push_back(file.name);
    }
    texts.resize(names.size(), file.text);
  }
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const std::array options = {target.c_str(), "--std=c++20", "--device-as-default-execution-space",
                              "--ptxas-options=--verbose"};
  CompiledKernels compiled;
  const auto require = [&](int status) {
    if (status == 0) return;
    fail<UnsupportedError>("NVRTC {} cannot compile for sm_{} ({}): {}", nvrtc.release(),
                           architecture, nvrtc.describe_error(status), compiled.log.substr(0, 600));
  };
  Nvrtc::Program program = nullptr;
  require(nvrtc.create(&program, "#include \"backend/cuda/kernels/entries.h\"\n", "sparsesync.cu",
                       static_cast<int>(names.size()), texts.data(), names.data()));
  const std::shared_ptr<Nvrtc::Program> owner(&program, nvrtc.destroy);
  const int status = nvrtc.compile(program, static_cast<int>(options.size()), options.data());
  std::size_t bytes = 0;
  require(nvrtc.log_size(program, &bytes));
  std::vector<char> log(bytes + 1);
  require(nvrtc.get_log(program, log.data()));
  compiled.log = log.data();
  require(status);
  require(nvrtc.image_size(program, &bytes));
  compiled.image.resize(bytes);
  require(nvrtc.get_image(program, compiled.image.data()));
  return compiled;
}

Buffer kernel_image(int architecture, int cuda_major) {
  const std::optional<fs::path> folder = cache_folder();
  if (!folder) return compile_kernels(architecture, cuda_major).image;
  const fs::path path = *folder / cache_name(architecture, open_nvrtc(cuda_major));
  Buffer image = read_cached(path);
  if (image.empty()) {
    image = compile_kernels(architecture, cuda_major).image;
    write_cached(path, image);
  }
  return image;
}

}  // namespace sparsesync::cuda
