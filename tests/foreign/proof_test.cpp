#include <cmath>

#include "foreign/support.hpp"
#include "support/simulated_store.hpp"

// A checkpoint is deleted only once a trainer could resume from another.

TEST_CASE("the newest step that every rank has written stays") {
  const std::string form = GENERATE("step{0}_rank{1}.pt", "shard-{1}-step{0}.pt", "state_step{0}_0000{1}.pt");
  const auto name = [&](int step, int rank) { return fmt::format(fmt::runtime(form), step, rank); };
  const TempDir run;
  for (const int step : {1, 2, 3}) write_checkpoints(run.path, {name(step, 0), name(step, 1), name(step, 2)});
  SECTION("one is missing") { fs::remove(run / name(3, 2)); }
  SECTION("one is short") { fs::resize_file(run / name(3, 2), 900); }
  SECTION("one has a hole") { write_text(run / name(3, 2), pt_file_with_a_hole()); }
  prune_to_last(run.path, 1);
  for (const int rank : {0, 1, 2}) {
    CHECK_FALSE(fs::exists(run / name(1, rank)));
    CHECK(fs::exists(run / name(2, rank)));
  }
  write_checkpoints(run.path, {name(3, 2)});
  prune_to_last(run.path, 1);
  CHECK(live_steps(run.path) == Steps{3, 3, 3});
}

TEST_CASE("a pattern for one part keeps the newest that has its other parts") {
  const auto [pattern, other] = GENERATE(table<std::string, std::string>(
      {{"model_{step}.pt", "optimizer_2.pt"}, {"model_{step}_rank0.pt", "model_2_rank1.pt"}}));
  const TempDir run;
  for (const int step : {1, 2, 3})
    write_checkpoints(run.path, {fmt::format(fmt::runtime(pattern), fmt::arg("step", step))});
  write_checkpoints(run.path, {other});
  prune_to_last(run.path, 1, pattern);
  CHECK(steps_of(Store(run.path, {}, pattern).list()) == Steps{2, 3});
  CHECK(fs::exists(run / other));
}

TEST_CASE("a Trainer's folder that a copy has not yet filled does not replace a whole one") {
  const std::string late =
      GENERATE("pytorch_model.bin", "optimizer.pt", "scheduler.pt", "rng_state_1.pth", "trainer_state.json");
  const TempDir run;
  for (const int step : {1, 2, 3}) write_trainer_folder(run.path, step);
  fs::remove(run / "checkpoint-3" / late);
  prune_to_last(run.path, 1);
  CHECK(visible_names(run.path) == NameSet{"checkpoint-2", "checkpoint-3"});
}

TEST_CASE("a folder stays if another checkpoint links to a file in it") {
  const TempDir run;
  for (const int step : {1, 2, 3}) write_trainer_folder(run.path, step);
  fs::remove(run / "checkpoint-3/pytorch_model.bin");
  fs::create_symlink("../checkpoint-1/pytorch_model.bin", run / "checkpoint-3/pytorch_model.bin");
  prune_to_last(run.path, 1);
  CHECK(visible_names(run.path) == NameSet{"checkpoint-1", "checkpoint-3"});
}

TEST_CASE("files of full size whose data has not arrived replace nothing") {
  const TempDir run;
  write_checkpoints(run.path, {"step1.pt", "step2.pt"});
  for (const char* name : {"step3.pt", "step4.pt"}) write_text(run / name, pt_file_with_a_hole());
  CHECK(prune_to_last(run.path, 2).warnings.size() == 2);
  CHECK(visible_names(run.path).size() == 4);
}

TEST_CASE("nothing of a series is deleted while it has no good checkpoint") {
  const TempDir run;
  for (const int step : {1, 2, 3, 4, 5})
    write_text(run / fmt::format("step{}.pt", step), pt_file(step, step > 2 ? 1 : NAN));
  Store store(run.path);
  store.rollback("2");
  SECTION("the losses are not finite") {}
  SECTION("the live files have not arrived") {
    fs::remove(run / "step1.pt");
    fs::resize_file(run / "step2.pt", 900);
  }
  const auto before = contents_of(run.path);
  const PruneReport report =
      store.prune({.overrides = {.keep_last = 1, .keep_abandoned_for = std::chrono::seconds(0)}});
  CHECK_THAT(report.warnings.at(0), ContainsSubstring("it has no checkpoint that is whole"));
  CHECK(contents_of(run.path) == before);
}

TEST_CASE("a rollback's record stays while its files may be on their way") {
  const TempDir run, elsewhere;
  write_checkpoints(run.path, {"step1.pt", "step2.pt"});
  Store(run.path).rollback("1");
  const fs::path aside = run / ".ckpt-rollback/000001";
  fs::rename(aside / "step2.pt", elsewhere / "step2.pt");
  prune_to_last(run.path, 1);
  SECTION("they arrive") {
    fs::rename(elsewhere / "step2.pt", aside / "step2.pt");
    CHECK(Store(run.path).undo_rollback().latest.step == 2);
  }
  SECTION("they never do") {
    set_age(aside, std::chrono::days(2));
    prune_to_last(run.path, 1);
    CHECK_FALSE(fs::exists(aside));
  }
}

TEST_CASE("a prune stops if the checkpoint that was to stay is moved away") {
  SimulatedFileSystem disk;
  const fs::path folder = context_on(disk).directory;
  create_directories(disk, folder);
  for (const int step : {1, 2, 3}) write_file(disk, folder / fmt::format("step{}.pt", step), pt_file(step));
  bool has_moved = false;
  disk.hook = [&](const SimulatedFileSystem::Operation& next) {
    if (next.changes && next.path.filename() == "step1.pt" && !std::exchange(has_moved, true))
      disk.remove_file(folder / "step3.pt");
  };
  CHECK(store_on(disk).prune({.overrides = {.keep_last = 1}}).decisions.at(1).reason ==
        "step3.pt has changed since it was checked");
  CHECK(steps_of(store_on(disk).list()) == Steps{2});
}

TEST_CASE("a rollback notices that a prune has emptied its target, although the folder is still there") {
  SimulatedFileSystem disk;
  disk.moves_between_folders = true;
  for (const int step : {1, 2}) {
    const fs::path folder = context_on(disk).directory / fmt::format("checkpoint-{}", step);
    create_directories(disk, folder);
    write_file(disk, folder / "pytorch_model.bin", pt_file(step));
    write_file(disk, folder / "trainer_state.json", R"({"global_step": 1})");
    write_file(disk, folder / "notes.txt", "mine");
  }
  bool has_pruned = false;
  disk.hook = [&](const SimulatedFileSystem::Operation& next) {
    if (next.name == "lock" && !std::exchange(has_pruned, true))
      store_on(disk).prune({.overrides = {.keep_last = 1}});
  };
  CHECK_THAT(error_from(ErrorCode::busy, [&] { store_on(disk).rollback("1"); }),
             ContainsSubstring("has changed"));
  CHECK(steps_of(store_on(disk).list()) == Steps{2});
}
