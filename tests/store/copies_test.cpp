#include "support/toy_trainer.hpp"

TEST_CASE("a store that was moved or copied keeps its rollbacks, pins and policy") {
  const TempDir temp;
  train(temp / "run", 4, {.every = 1});
  Store(temp / "run").rollback("3");
  Store(temp / "run").pin("1");
  Store(temp / "run").set_policy({.keep_last = 1});
  copy_tree(temp / "run", temp / "a copy é");
  fs::rename(temp / "run", temp / "moved");
  fs::create_directory_symlink(temp / "moved", temp / "link");
  for (const char* name : {"a copy é", "link/"}) {
    CHECK(resumed_step(temp / name) == 3);
    train(temp / name, 5, {});
    CHECK(live_steps(temp / name) == Steps{1, 5});
  }
}

TEST_CASE("a directory of copied checkpoints resumes from the newest") {
  const TempDir temp;
  train(temp / "run", 3, {.every = 1});
  if (GENERATE(false, true)) Manager(temp / "new").close();
  copy_tree(temp / "run/step-00000001", temp / "new/step-00000001");
  CHECK(resumed_step(temp / "new") == 1);
  copy_tree(temp / "run/step-00000002", temp / "new/renamed");
  CHECK(resumed_step(temp / "new") == 2);
  train(temp / "new", 5, {.every = 1, .retention = {.keep_last = 2}});
  CHECK(live_steps(temp / "new") == Steps{2, 4, 5});

  for (const char* name : {"renamed", "step-00000005"}) copy_tree(temp / "new" / name, temp / "third" / name);
  CHECK(resumed_step(temp / "third") == 5);
}

TEST_CASE("a copied checkpoint and a new policy make a new run, with no warning") {
  const TempDir temp;
  const fs::path fork = temp / "fork";
  train(temp / "run", 2, {.every = 1});
  copy_tree(temp / "run/step-00000002", fork / "step-00000002");
  Store(fork).set_policy({.keep_last = 2});
  CHECK(Store(fork).prune().warnings.empty());
  ToyTrainer trainer(fork, {.every = 1, .async = false});
  trainer.train_to(trainer.resume() + 3);
  CHECK(trainer.warnings.text().empty());
  CHECK(live_steps(fork) == Steps{4, 5});
  CHECK(read_state({fork})->store != read_state({temp / "run"})->store);
}

TEST_CASE("copies of several runs, or half a copy, are no reason to start from zero") {
  const TempDir temp;
  train(temp / "a", 1, {});
  train(temp / "b", 2, {});
  copy_tree(temp / "a/step-00000001", temp / "mixed/step-00000001");
  SECTION("several runs") {
    copy_tree(temp / "b/step-00000002", temp / "mixed/step-00000002");
    CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { resumed_step(temp / "mixed"); }),
               ContainsSubstring("different runs"));
  }
  SECTION("half a copy") {
    fs::remove(temp / "mixed/step-00000001/manifest.json");
    CHECK_THAT(error_from(ErrorCode::damaged, [&] { resumed_step(temp / "mixed"); }),
               ContainsSubstring("no manifest"));
    CHECK(fs::exists(temp / "mixed/step-00000001/rank-00000.data"));
  }
}

TEST_CASE("a checkpoint copied into a run loads by name, and is neither latest nor pruned") {
  const TempDir temp;
  train(temp / "run", 2, {.every = 1});
  const bool is_fork = GENERATE(false, true);
  if (is_fork) copy_tree(temp / "run", temp / "other");
  train(temp / "other", 50, {.every = 10});
  copy_tree(temp / "other/step-00000050", temp / "run/step-00000050");
  copy_tree(temp / "run/step-00000001", temp / "run/backup");
  train(temp / "run", 3, {.retention = {.keep_last = 1}});
  Store store(temp / "run");
  CHECK(resumed_step(temp / "run") == 3);
  CHECK(live_steps(temp / "run") == Steps{3});
  CHECK(store.open("step-00000050").info().copied_in);
  CHECK(store.open("backup").info().step == 1);
  error_from(ErrorCode::invalid_state, [&] { store.rollback("step-00000050"); });
}

TEST_CASE("an unreadable state.json stops prune and resume, but not reading") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  flip_bit(temp / "state.json", 40);
  Warnings warnings;
  Store store(temp.path, warnings.logger());
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { store.prune({.overrides = {.keep_last = 1}}); }),
             ContainsSubstring("state.json"));
  error_from(ErrorCode::damaged, [&] { resumed_step(temp.path); });
  CHECK(steps_of(store.list()) == Steps{1, 2, 3});
  CHECK(store.open("2").info().step == 2);
  CHECK(store.verify().back().status == Status::damaged);
  fs::remove(temp / "state.json");
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { store.prune({.overrides = {.keep_last = 1}}); }),
             ContainsSubstring("is missing"));
  CHECK(resumed_step(temp.path) == 3);
}
