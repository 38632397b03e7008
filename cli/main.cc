#include "command.h"

int main(int argc, char** argv) {
  return sparsesync::cli::run_command({argv + 1, argv + argc});
}
