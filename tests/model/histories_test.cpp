// Drives the public API through random histories of a run, and compares the run with a model after each
// action. CKPT_MODEL_SEEDS=FIRST-LAST chooses other seeds.

#include <cstdlib>
#include <numeric>

#include "model/file_actions.hpp"
#include "model/operator_actions.hpp"

namespace model {
namespace {

struct Action {
  std::string_view name;
  std::size_t weight;
  bool (*run)(World&);
};

// A new feature gets a row here, and its promises go into Model.
constexpr std::array actions{
    Action{"train", 8, train},
    Action{"train beside a pruner", 4, train_beside_a_pruner},
    Action{"stop", 1, stop},
    Action{"crash", 3, crash},
    Action{"resume", 2, resume},
    Action{"roll back", 3, roll_back},
    Action{"undo", 3, undo_rollback},
    Action{"pin", 3, pin_or_unpin},
    Action{"record", 2, record_later},
    Action{"policy", 2, change_policy},
    Action{"import", 2, import_from_elsewhere},
    Action{"verify", 2, verify},
    Action{"flip a bit", 2, flip_a_bit},
    Action{"shorten a file", 2, shorten_a_file},
    Action{"remove a file", 2, remove_a_file},
    Action{"bring a file back", 3, bring_a_file_back},
    Action{"a day passes", 1, let_a_day_pass},
    Action{"prune without state.json", 1, prune_without_state_file},
    Action{"an old state.json", 1, restore_an_old_state_file},
    Action{"copy", 2, copy_the_run},
    Action{"move", 2, move_the_run},
};

const Action& random_action(Dice& dice) {
  const auto add_weight = [](std::size_t sum, const Action& it) { return sum + it.weight; };
  std::size_t ticket =
      dice.below(std::accumulate(actions.begin(), actions.end(), std::size_t{0}, add_weight));
  const Action* action = actions.data();
  for (; ticket >= action->weight; ++action) ticket -= action->weight;
  return *action;
}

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

void run_history(std::uint64_t seed, int length, std::string& trace, Counts& counts) {
  const Watchdog watchdog;
  World world(seed, trace);
  if (world.shares_files) world.note("with shared files");
  const auto act = [&](std::string_view name, bool (*run)(World&)) {
    trace.append("\n").append(name).append(":");
    Watchdog::restart(trace);
    const bool has_acted = run(world);
    if (!has_acted) world.note("nothing to do");
    counts[name] += has_acted ? 1 : 0;
    world.check();
    return has_acted;
  };

  act("policy", change_policy);
  act("train", train);
  for (int i = 0; i < length; ++i) {
    const Action& action = random_action(world.dice);
    act(action.name, action.run);
    if (!world.dice.one_in(3)) act("prune", prune);
  }
  // With every file back, all that was promised must load, and the run must go on from the right step.
  while (act("bring a file back", bring_a_file_back)) {
  }
  world.read_all_again();
  act("verify", verify);
  act("resume", resume);
}

void run_histories(std::uint64_t first, std::uint64_t last, int length) {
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
      run_history(seed, length, trace, counts);
      SUCCEED();
    } catch (const std::exception& error) {
      FAIL_CHECK(trace << "\nseed " << seed << " failed: " << error.what());
    }
  }
  if (chosen) return;
  for (const Action& action : actions) {
    INFO(action.name);
    CHECK(counts[action.name] > 0);
  }
}

TEST_CASE("random histories lose nothing that was promised") { run_histories(1, 12, 30); }

TEST_CASE("long random histories lose nothing that was promised", "[slow][exhaustive]") {
  run_histories(1001, 1030, 60);
}

}  // namespace
}  // namespace model
