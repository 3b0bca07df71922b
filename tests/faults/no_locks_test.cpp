#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

TEST_CASE("no locks: ranks train, and a run is verified, pruned and rolled back, whichever error says so") {
  SimulatedFileSystem disk;
  // 524 is the kernel's own ENOTSUPP, which has no name in libc.
  const int error = GENERATE(ENOSYS, ENOLCK, EOPNOTSUPP, EINVAL, 524);
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "lock" || (operation.name == "sync directory" && error != ENOLCK))
      throw SystemError(error, operation.name, operation.path);
  };
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, context_on(disk), {.every = 1});
    trainer.resume();
    trainer.step_to(4);
    trainer.manager.close();
    expect(ranks->rank() != 0 || trainer.warnings.text().find("without locks") != std::string::npos);
  });
  for (const CheckpointInfo& info : store_on(disk).verify()) CHECK(info.status == Status::ok);
  store_on(disk).prune({.overrides = {.keep_last = 2}});
  CHECK(steps_of(store_on(disk).list()) == Steps{3, 4});
  store_on(disk).rollback("3");
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, context_on(disk));
    expect(trainer.resume() == 3 && trainer.is_whole());
  });
}
