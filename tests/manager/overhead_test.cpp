#include <barrier>

#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"
#include "trainer/overhead_budget.hpp"

TEST_CASE("max_overhead spends its share of the time on saves, whatever they cost") {
  const double share = GENERATE(0.01, 0.1), pause = GENERATE(0.05, 3.0), slowdown = GENERATE(0.0, 0.5);
  constexpr double step_seconds = 0.1, write_seconds = 0.4;
  OverheadBudget budget(share);
  double now = 0, waited = 0, written_at = 0;
  constexpr int steps = 200'000;
  for (int step = 0; step < steps; ++step) {
    now += step_seconds * (now < written_at ? 1 + slowdown : 1);
    budget.note_step(now, waited, now < written_at, write_seconds);
    if (budget.seconds_left(now) > 0) continue;
    REQUIRE(now >= written_at);
    now += pause;
    budget.note_save(now);
    waited += pause;
    written_at = now + write_seconds;
  }
  const double lost = 1 - steps * step_seconds / now;
  CHECK(lost <= 1.05 * share);
  CHECK(lost >= 0.8 * share);
}

TEST_CASE("max_overhead starts no save while one is being written") {
  SimulatedFileSystem disk;
  std::atomic<bool> is_held = true;
  Options options = orderly({.max_overhead = 0.9});
  options.async = true;
  ToyTrainer trainer(context_on(disk), options);
  trainer.resume();
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    if (operation.name == "rename" && operation.path.filename().native().starts_with("manifest"))
      is_held.wait(true);
  };
  CHECK(trainer.train_to(1).saved);
  bool has_saved = false;
  while (trainer.at.step < 200) has_saved |= trainer.train_to(trainer.at.step + 1).saved;
  is_held = false;
  is_held.notify_all();
  CHECK_FALSE(has_saved);
  while (!trainer.train_to(trainer.at.step + 1).saved) sleep_seconds(0.001);
  trainer.manager.wait();
  CHECK(store_on(disk).find("latest").metadata->reason == "within 90% overhead");
}

TEST_CASE("with max_overhead all ranks save at the same steps") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  std::array<Steps, 2> saved;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.max_overhead = 0.5});
    for (Steps& own = saved.at(static_cast<std::size_t>(ranks->rank())); own.size() < 4;) {
      collective.arrive_and_wait();
      if (trainer.step().saved) own.push_back(trainer.at.step);
    }
    trainer.manager.close();
  });
  CHECK(saved[0] == saved[1]);
  CHECK(live_steps(temp.path) == saved[0]);
}

TEST_CASE("max_overhead is a fraction") {
  const TempDir temp;
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { Manager(temp.path, {.max_overhead = 1}); }),
             ContainsSubstring("1% is 0.01"));
  for (const double bad : {-0.1, std::nan("")})
    error_from(ErrorCode::invalid_argument, [&] { Manager(temp.path, {.max_overhead = bad}); });
}
