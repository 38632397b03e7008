#pragma once

#include <functional>
#include <string>
#include <vector>

namespace sparsesync::cli {

// Turns the JSON of `analyze` into a page. Loading one throws if what it needs is not installed.
using Renderer = std::function<std::string(const std::string& summary)>;
using LoadRenderer = std::function<Renderer()>;

// The folder of a Hugging Face Hub model, which it downloads. Any other text comes back as it is.
using FindOnHub = std::function<std::string(const std::string& text)>;

// What only the Python package has. Either may be null.
struct Extensions {
  LoadRenderer load_renderer;
  FindOnHub find_on_hub;
};

// The whole command, without the program's name. Returns 0 for success, 1 for failure and 2 for a
// mistake in usage.
int run_command(std::vector<std::string> words, const Extensions& extensions = {});

}  // namespace sparsesync::cli
