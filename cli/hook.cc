#include "hook.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "console.h"

namespace sparsesync::cli {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t spawn(const std::string& command, const std::map<std::string, std::string>& added,
            const File& lock, bool keeps_stdout_clean) {
  std::vector<std::string> words = {"/bin/sh", "-c", "--", command};
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    if (!added.contains(variable.substr(0, variable.find('=')))) variables.push_back(variable);
  }
  for (const auto& [name, value] : added) variables.push_back(fmt::format("{}={}", name, value));

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  // Scripts use the single digits for themselves.
  constexpr int kLockDescriptor = 19;
  ::posix_spawn_file_actions_adddup2(&actions, lock.descriptor(), kLockDescriptor);
  if (keeps_stdout_clean)
    ::posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  // Python ignores these two, and a child would inherit that.
  sigset_t defaults;
  ::sigemptyset(&defaults);
  ::sigaddset(&defaults, SIGPIPE);
  ::sigaddset(&defaults, SIGXFSZ);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setsigdefault(&attributes, &defaults);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  const int error = ::posix_spawn(&child, words[0].c_str(), &actions, &attributes,
                                  pointers_to(words).data(), pointers_to(variables).data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot run --exec");
  return child;
}

}  // namespace

void run_hook(const std::string& command, const std::map<std::string, std::string>& environment,
              const File& lock, bool keeps_stdout_clean) {
  if (!lock.try_lock(File::Lock::kShared)) fail<StoreError>("cannot lock the mirror for --exec.");
  const pid_t child = spawn(command, environment, lock, keeps_stdout_clean);
  int status = 0;
  bool has_asked_to_end = false;
  for (pid_t ended = 0; ended != child; ended = ::waitpid(child, &status, WNOHANG)) {
    if (ended < 0 && errno != EINTR) {
      throw std::system_error(errno, std::generic_category(), "cannot wait for --exec");
    }
    if (was_interrupted() && !has_asked_to_end) has_asked_to_end = ::kill(child, SIGTERM) == 0;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  // A server that the command has left running on purpose must not hold the mirror still.
  if (WIFEXITED(status) && (WEXITSTATUS(status) == 0 || !has_asked_to_end)) lock.unlock();
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;
  if (was_interrupted()) throw Interrupted();
  fail<std::runtime_error>("the --exec command {} {}. The mirror is sound: pull again to rerun it.",
                           WIFEXITED(status) ? "exited with status" : "was ended by signal",
                           WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
}

}  // namespace sparsesync::cli
