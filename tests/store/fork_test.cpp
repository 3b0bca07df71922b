#include "convert/fork.hpp"

#include "support/simulated_store.hpp"

namespace {

Context fork_context(SimulatedFileSystem& disk) {
  Context context = context_on(disk);
  context.directory = "/runs/fork";
  return context;
}

void train_source(SimulatedFileSystem& disk) {
  ToyTrainer trainer(context_on(disk), orderly({.every = 1}));
  trainer.resume();
  trainer.train_to(3);
}

void fork_step_2(SimulatedFileSystem& disk) {
  fork_run(Access::backend_of(store_on(disk)), "2", fork_context(disk));
}

// A fork that has not finished can be made again, and in neither case is the source harmed.
void check_fork_and_source(SimulatedFileSystem& disk, bool has_finished) {
  const Context context = fork_context(disk);
  const bool is_there = disk.status(context.directory) && Catalog(context).has_checkpoints();
  CHECK((is_there || !has_finished));
  if (!is_there) fork_step_2(disk);
  for (const auto& [where, step] : {std::pair{context, 2}, {context_on(disk), 3}}) {
    ToyTrainer trainer(where, orderly());
    CHECK(trainer.resume() == step);
    CHECK(trainer.is_intact());
  }
}

}  // namespace

TEST_CASE("a power cut at any moment of a fork leaves a whole one or none") {
  SimulatedFileSystem disk;
  train_source(disk);
  std::mt19937 random(1);
  std::vector<std::unique_ptr<SimulatedFileSystem>> cuts;
  disk.hook = [&](SimulatedFileSystem::Operation& it) {
    if (it.changes) cuts.push_back(disk.after_power_cut(random, 0.5));
  };
  fork_step_2(disk);
  disk.hook = {};
  CHECK(cuts.size() > 10);
  for (const auto& cut : cuts) check_fork_and_source(*cut, false);
  check_fork_and_source(*disk.after_power_cut(random, 0), true);
}

TEST_CASE("an I/O error at any moment of a fork leaves a whole one or none") {
  for (int failing = 0, count = 1; failing < count; ++failing) {
    SimulatedFileSystem disk;
    train_source(disk);
    count = 0;
    disk.hook = [&](SimulatedFileSystem::Operation& it) {
      if (it.changes && count++ == failing) throw SystemError(EIO, it.name, it.path);
    };
    bool has_finished = true;
    try {
      fork_step_2(disk);
    } catch (const Error&) {
      has_finished = false;
      ++count;
    }
    disk.hook = {};
    INFO(failing);
    check_fork_and_source(disk, has_finished);
  }
}
