#include "blocks.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <numeric>
#include <vector>

#include "address_space.h"

namespace sparsesync::emulator {
namespace {

namespace context = boost::context;

// The odd size spreads the stacks over the cache's sets.
constexpr std::size_t kStackBytes = 128 * 1024 + 7 * 64;

// A stack that each thread of this number uses in turn.
struct KeptStack {
  [[nodiscard]] context::stack_context allocate() const {
    static auto* const all = new std::uint8_t[cuda::kBlockThreads * kStackBytes];
    return {kStackBytes, all + (thread + 1) * kStackBytes};
  }
  void deallocate(context::stack_context& /*stack*/) const {}

  std::uint32_t thread;
};

struct Thread {
  context::fiber fiber;
  context::fiber scheduler;
  const char* barrier = nullptr;  // Null once it has ended.
};

Thread* current = nullptr;

std::string_view short_name(std::string_view site) {
  return site.substr(site.rfind('/') + 1);
}

std::vector<std::uint32_t> shuffled(std::uint32_t count) {
  std::vector<std::uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), state().random);
  return order;
}

void run_block(const Function& function, const cuda::Launch& argument,
               std::vector<Thread>& threads) {
  const auto count = static_cast<std::uint32_t>(threads.size());
  for (std::uint32_t number = 0; number < count; ++number) {
    Thread& thread = threads[number];
    thread.fiber = {std::allocator_arg, KeptStack{number}, [&](context::fiber&& scheduler) {
                      thread.scheduler = std::move(scheduler);
                      function.body(argument);
                      thread.barrier = nullptr;
                      return std::move(thread.scheduler);
                    }};
  }
  while (true) {
    for (const std::uint32_t number : shuffled(count)) {
      current = &threads[number];
      running.thread.x = number;
      current->fiber = std::move(current->fiber).resume();
    }
    const char* barrier = threads[0].barrier;
    if (std::ranges::any_of(threads, [&](const Thread& one) { return one.barrier != barrier; })) {
      fault("not all threads of a block reach the same barrier");
    }
    if (barrier == nullptr) return;
    state().barriers.emplace(short_name(barrier));
  }
}

}  // namespace

void reach_barrier(const char* site) {
  const std::string& skipped = state().settings.skipped_barrier;
  if (!skipped.empty() && skipped == short_name(site)) return;
  Thread& thread = *current;
  thread.barrier = site;
  thread.scheduler = std::move(thread.scheduler).resume();
}

void run_grid(const Function& function, const Grid& grid, const cuda::Launch& argument) {
  if (state().settings.skipped_kernel == function.shape.name) return;
  std::vector<std::uint8_t> shared(grid.shared_bytes);
  std::vector<Thread> threads(grid.threads);
  running = {.device = grid.device, .shared_memory = shared.data()};
  for (const std::uint32_t block : shuffled(grid.blocks)) {
    running.block.x = block;
    fill_with_garbage(shared.data(), shared.size());
    run_block(function, argument, threads);
  }
}

}  // namespace sparsesync::emulator
