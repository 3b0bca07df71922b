#include "support/toy_trainer.hpp"

TEST_CASE("close marks a run finished only if its last step or resume went well") {
  const TempDir temp;
  train(temp.path, 2, {});
  ToyTrainer trainer(temp.path, {.health = {.signals = {SIGUSR1}}});
  const auto fail_to_resume = [&] {
    error_from(ErrorCode::mismatch, [&] { trainer.resume({.only = {"no such part"}}); });
  };
  const auto be_preempted = [&] {
    trainer.resume();
    REQUIRE(raise(SIGUSR1) == 0);
    REQUIRE(trainer.train_to(3).stop);
  };

  bool is_finished = false;
  SECTION("a resume that failed") {
    fail_to_resume();
    error_from(ErrorCode::invalid_state, [&] { trainer.manager.save({.step = 5}); });
  }
  SECTION("a resume that failed, and one that did not") {
    fail_to_resume();
    trainer.resume();
    is_finished = true;
  }
  SECTION("a second resume that failed") {
    trainer.resume();
    fail_to_resume();
  }
  SECTION("a second resume that failed, and a step") {
    trainer.resume();
    fail_to_resume();
    trainer.train_to(3);
    is_finished = true;
  }
  SECTION("a preemption") { be_preempted(); }
  SECTION("a preemption, and a resume without a step") {
    be_preempted();
    trainer.resume();
  }
  SECTION("a preemption, and a further step") {
    be_preempted();
    trainer.train_to(4);
    is_finished = true;
  }
  trainer.manager.close();
  CHECK(Store(temp.path).status().finished == is_finished);
}
