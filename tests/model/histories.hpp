#pragma once

#include <cstdlib>
#include <numeric>
#include <span>

#include "model/training_actions.hpp"

// Runs random actions on a world, and checks it after each. CKPT_MODEL_SEEDS=FIRST-LAST chooses other seeds.
namespace model {

template <typename AnyWorld>
struct Action {
  std::string_view name;
  std::size_t weight;
  bool (*run)(AnyWorld&);
};

// Ends the process if an action hangs, and prints the history up to it. It has no thread, because actions
// fork.
class Watchdog {
 public:
  Watchdog() : earlier_(std::signal(SIGALRM, report)) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    alarm(0);
    std::signal(SIGALRM, earlier_);
  }

  static void restart(const std::string& trace) {
    alarm(0);
    message = trace + "\nThis action hangs.\n";
    alarm(180);
  }

 private:
  static void report(int /*signal*/) {
    _exit(write(STDERR_FILENO, message.data(), message.size()) < 0 ? 2 : 1);
  }

  static inline std::string message;
  void (*earlier_)(int);
};

using Counts = std::map<std::string_view, int>;

template <typename AnyWorld>
struct History {
  History(std::uint64_t seed, std::string& its_trace, Counts& all_counts)
      : world(seed, its_trace), trace(its_trace), counts(all_counts) {
    if (world.shares_files) world.note("with shared files");
  }

  bool act(std::string_view name, bool (*run)(AnyWorld&)) {
    trace.append("\n").append(name).append(":");
    Watchdog::restart(trace);
    const bool has_acted = run(world);
    if (!has_acted) world.note("nothing to do");
    counts[name] += has_acted ? 1 : 0;
    world.check();
    return has_acted;
  }

  void act_at_random(std::span<const Action<AnyWorld>> actions) {
    const auto add_weight = [](std::size_t sum, const Action<AnyWorld>& it) { return sum + it.weight; };
    std::size_t ticket =
        world.dice.below(std::accumulate(actions.begin(), actions.end(), std::size_t{0}, add_weight));
    const Action<AnyWorld>* action = actions.data();
    for (; ticket >= action->weight; ++action) ticket -= action->weight;
    act(action->name, action->run);
  }

  Watchdog watchdog;
  AnyWorld world;
  std::string& trace;
  Counts& counts;
};

template <typename AnyWorld>
void run_histories(std::uint64_t first, std::uint64_t last, int length,
                   std::span<const Action<AnyWorld>> actions, void (*run_history)(History<AnyWorld>&, int)) {
  const char* chosen = std::getenv("CKPT_MODEL_SEEDS");
  if (chosen) {
    char dash = 0;
    INFO("CKPT_MODEL_SEEDS must be a range, such as 7-7");
    REQUIRE((std::istringstream(chosen) >> first >> dash >> last && dash == '-' && first <= last));
  }
  Counts counts;
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    std::string trace = "seed " + std::to_string(seed);
    try {
      History<AnyWorld> history(seed, trace, counts);
      run_history(history, length);
      SUCCEED();
    } catch (const std::exception& error) {
      FAIL_CHECK(trace << "\nseed " << seed << " failed: " << error.what());
    }
  }
  if (chosen) return;
  for (const Action<AnyWorld>& action : actions) {
    INFO(action.name);
    CHECK(counts[action.name] > 0);
  }
}

}  // namespace model
