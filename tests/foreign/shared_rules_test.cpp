#include <cmath>

#include "support/foreign_files.hpp"
#include "support/simulated_store.hpp"

// Other tools' folders go by the same rules as our own runs.

namespace {

const fs::path foreign_run = "/runs/gpt";

void write_epochs(SimulatedFileSystem& disk, const std::vector<double>& losses) {
  create_directories(disk, foreign_run);
  for (std::size_t epoch = 1; epoch <= losses.size(); ++epoch)
    write_file(disk, foreign_run / fmt::format("epoch{}.pt", epoch), pt_file(1, losses[epoch - 1]));
}

// Runs `action` once, just before the next lock is taken, as another process might.
void before_next_lock(SimulatedFileSystem& disk, const std::function<void()>& action) {
  disk.hook = [action, is_done = false](const SimulatedFileSystem::Operation& operation) mutable {
    if (operation.name == "lock" && !std::exchange(is_done, true)) action();
  };
}

}  // namespace

TEST_CASE("a reference means the same checkpoint in our run and in another tool's") {
  const std::vector<double> losses{3, 1, 1, -HUGE_VAL, 2};
  SimulatedFileSystem theirs;
  write_epochs(theirs, losses);
  const TempDir ours;
  ToyTrainer trainer(ours.path);
  for (const double loss : losses) {
    trainer.take_step();
    trainer.manager.save(trainer.at, {.loss = loss});
  }
  trainer.manager.close();

  for (Store store : {Store(ours.path), store_on(theirs)}) {
    // The older of two equal scores wins, and a loss that is not finite is never the best.
    for (const auto& [ref, step] :
         std::map<std::string, int>{{" Latest/", 5}, {"BEST", 2}, {"003", 3}, {"step-4", 4}})
      CHECK(store.find(ref).step == step);
    CHECK_THAT(error_from(ErrorCode::not_found, [&] { store.find("newest"); }),
               ContainsSubstring("has no checkpoint 'newest'; give a step, an id, latest or best"));
    store.set_policy({.best_mode = BestMode::max});
    CHECK(store.find("best").step == 1);
  }
}

TEST_CASE("a rollback in another tool's folder looks again under the lock") {
  SimulatedFileSystem disk;
  disk.moves_between_folders = true;
  write_epochs(disk, {1, 1, 1});
  before_next_lock(disk, [&] { store_on(disk).prune({.overrides = {.keep_last = 1}}); });
  CHECK_THAT(error_from(ErrorCode::not_found, [&] { store_on(disk).rollback("1"); }),
             ContainsSubstring("epoch1.pt: it has just been deleted"));
  CHECK(steps_of(store_on(disk).list()) == Steps{3});
}

TEST_CASE("two prunes in another tool's folder may overlap") {
  SimulatedFileSystem disk;
  disk.moves_between_folders = true;
  write_epochs(disk, {1, 1, 1});
  store_on(disk).rollback("2");
  const PruneOptions options{.overrides = {.keep_last = 1, .keep_abandoned_for = std::chrono::seconds(0)}};
  bool has_overlapped = false;
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    const bool lists_rollback =
        operation.name == "list" && operation.path.parent_path().filename() == ".ckpt-rollback";
    if (lists_rollback && !std::exchange(has_overlapped, true)) store_on(disk).prune(options);
  };
  CHECK(store_on(disk).prune(options).errors.empty());
  CHECK(has_overlapped);
  CHECK(steps_of(store_on(disk).list(true)) == Steps{2});
}

TEST_CASE("a prune in another tool's folder plans again under the lock, and reads the new survivor") {
  SimulatedFileSystem disk;
  write_epochs(disk, {1, 1, 1});
  std::string damaged = pt_file(7);
  damaged[damaged.find(std::string(100, '\7'))] ^= 1;
  before_next_lock(disk, [&] { write_file(disk, foreign_run / "epoch4.pt", damaged); });
  const PruneReport report = store_on(disk).prune({.overrides = {.keep_last = 1}});
  REQUIRE(report.warnings.size() == 1);
  CHECK_THAT(report.warnings[0], ContainsSubstring("epoch4.pt is damaged, so an older checkpoint stays"));
  CHECK(steps_of(store_on(disk).list()) == Steps{3, 4});
}
