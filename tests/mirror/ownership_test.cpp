#include "mirror/support.hpp"

namespace mirror_ownership {
namespace {

TEST_CASE_METHOD(MirroredRun, "a stale disk that started during an outage changes nothing in the mirror") {
  train(local, 2, options());
  if (GENERATE(true, false)) {
    train(other, 5, options());
  } else {  // The disk is an old snapshot of the one that went on.
    copy_tree(local, other);
    train(local, 5, options());
    fs::remove_all(local);
    fs::rename(other, local);
  }
  const auto before = files_below(mirror);
  go_down();
  {
    ToyTrainer trainer(local, options({.keep_last = 1}));
    CHECK(trainer.resume() == 2);
    trainer.train_to(GENERATE(2, 3));
    trainer.manager.wait();
    come_back();
    trainer.train_to(7);
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("saves only to its own disk"));
  }
  CHECK(live_steps(local) == Steps{7});
  ToyTrainer trainer(local, options());
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(); }),
             ContainsSubstring("have diverged"));
  CHECK(files_below(mirror) == before);
}

TEST_CASE_METHOD(MirroredRun, "another run's mirror is refused, and so is the run's own directory") {
  train(local, 2, options());
  train(other, 1, {.every = 1});
  const auto before = files_below(mirror);
  {
    ToyTrainer trainer(other, options());
    CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(); }),
               ContainsSubstring("another run"));
  }
  error_from(ErrorCode::invalid_state, [&] { sync_directories(other, mirror); });
  error_from(ErrorCode::invalid_state, [&] { sync_directories(mirror, other); });
  error_from(ErrorCode::invalid_argument, [&] { ToyTrainer(mirror, options()); });
  CHECK(files_below(mirror) == before);
  CHECK(!fs::exists(other / "mirror.json"));
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [] { Manager("s3:/lab/gpt"); }),
             ContainsSubstring("mirror=\"s3://lab/gpt\""));
}

TEST_CASE_METHOD(MirroredRun, "a trainer that has been replaced stops writing and deleting") {
  ToyTrainer first(local, options({.keep_last = 1}));
  first.resume();
  first.train_to(2);
  wait_for_steps(mirror, {2});
  train(other, 3, options({.keep_last = 5}));
  first.train_to(6);
  first.manager.close();
  CHECK_THAT(first.warnings.text(), ContainsSubstring("another trainer has taken over"));
  CHECK(live_steps(local) == Steps{6});
  CHECK(live_steps(mirror) == Steps{2, 3});
  CHECK(Store(mirror).policy().keep_last == 5);
  CHECK(Store(mirror).list(true).size() == 2);
}

TEST_CASE_METHOD(MirroredRun, "changes on the mirror reach a running trainer before it deletes there") {
  ToyTrainer trainer(local, options({.keep_last = 2}));
  trainer.resume();
  trainer.train_to(2);
  wait_for_steps(mirror, {1, 2});
  Store(mirror).pin("1");
  Store(mirror).record("2", {{"score", 1}});
  Store(mirror).set_policy({.keep_last = 1, .keep_best = 1, .best_metric = "score"});
  trainer.train_to(7);
  trainer.manager.close();
  CHECK(live_steps(mirror) == Steps{1, 2, 6, 7});  // The last two await their scores.
  CHECK(Store(local).policy().keep_best == 1);
  CHECK(Store(local).find("1").pinned);
  CHECK(Store(local).find("best").step == 2);
}

TEST_CASE_METHOD(MirroredRun, "a rollback on the mirror holds, also against a trainer that is running") {
  {
    ToyTrainer trainer(local, options());
    trainer.resume();
    trainer.train_to(3);
    wait_for_steps(mirror, {1, 2, 3});
    CHECK(steps_of(Store(mirror).rollback("2").abandoned) == Steps{3});
    trainer.train_to(5);
    trainer.manager.close();
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("has been rolled back on"));
  }
  CHECK(live_steps(local) == Steps{1, 2, 3, 4, 5});
  CHECK(live_steps(mirror) == Steps{1, 2});
  CHECK_THAT(run_ckpt({"log", mirror}).out, ContainsSubstring("rolled back"));
  train(local, 2, options());
  CHECK(live_steps(local) == Steps{1, 2});
  Store(mirror).undo_rollback();
  CHECK(step_on_new_machine() == 5);
}

TEST_CASE_METHOD(MirroredRun,
                 "a rollback that is undone on the mirror sets aside nothing that it had not got") {
  train(local, 3, options());
  if (GENERATE(true, false)) {
    train(local, 6, {.every = 1});
    Store(mirror).rollback("2");
    Store(mirror).undo_rollback();
  } else {
    ToyTrainer trainer(local, options());
    trainer.resume();
    Store(mirror).rollback("2");
    trainer.train_to(5);
    while (trainer.warnings.text().empty()) sleep_seconds(0.01);
    Store(mirror).undo_rollback();
    trainer.train_to(6);
    trainer.manager.close();
    CHECK(live_steps(mirror).back() == 6);
  }
  train(local, 6, options());
  CHECK(Store(local).list(true).size() == 6);
  CHECK(live_steps(mirror) == Steps{1, 2, 3, 4, 5, 6});
}

}  // namespace
}  // namespace mirror_ownership
