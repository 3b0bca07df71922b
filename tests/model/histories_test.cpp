// Drives the public API through random histories of a run, and compares the run with a model after each
// action.

#include "model/histories.hpp"
#include "model/file_actions.hpp"
#include "model/operator_actions.hpp"

namespace model {
namespace {

// A new feature gets a row here, and its promises go into Model.
constexpr std::array actions{
    Action<World>{"train", 8, train},
    Action<World>{"train beside a pruner", 4, train_beside_a_pruner},
    Action<World>{"stop", 1, stop},
    Action<World>{"crash", 3, crash},
    Action<World>{"resume", 2, resume},
    Action<World>{"roll back", 3, roll_back},
    Action<World>{"undo", 3, undo_rollback},
    Action<World>{"pin", 3, pin_or_unpin},
    Action<World>{"record", 2, record_later},
    Action<World>{"policy", 2, change_policy},
    Action<World>{"import", 2, import_from_elsewhere},
    Action<World>{"verify", 2, verify},
    Action<World>{"flip a bit", 2, flip_a_bit},
    Action<World>{"shorten a file", 2, shorten_a_file},
    Action<World>{"remove a file", 2, remove_a_file},
    Action<World>{"bring a file back", 3, bring_a_file_back},
    Action<World>{"a day passes", 1, let_a_day_pass},
    Action<World>{"prune without state.json", 1, prune_without_state_file},
    Action<World>{"an old state.json", 1, restore_an_old_state_file},
    Action<World>{"copy", 2, copy_the_run},
    Action<World>{"move", 2, move_the_run},
};

void run_history(History<World>& history, int length) {
  history.act("policy", change_policy);
  history.act("train", train);
  for (int i = 0; i < length; ++i) {
    history.act_at_random(actions);
    if (!history.world.dice.one_in(3)) history.act("prune", prune);
  }
  // With every file back, all that was promised must load, and the run must go on from the right step.
  while (history.act("bring a file back", bring_a_file_back)) {
  }
  history.world.read_all_again();
  history.act("verify", verify);
  history.act("resume", resume);
}

TEST_CASE("random histories lose nothing that was promised") {
  run_histories<World>(1, 12, 30, actions, run_history);
}

TEST_CASE("long random histories lose nothing that was promised", "[slow][exhaustive]") {
  run_histories<World>(1001, 1030, 60, actions, run_history);
}

}  // namespace
}  // namespace model
