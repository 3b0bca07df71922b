#include <barrier>
#include <random>

#include "support/rank_trainer.hpp"

namespace {

// Holds one tracked number, and is as full as it is told.
class Gauge final : public Device {
 public:
  std::string name() const override { return "gauge"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void synchronize() override {}
  std::optional<DeviceMemory> memory() override { return DeviceMemory{10, 100, percent, 0}; }

  std::uint64_t percent = 20;
  float number = 0;
};

}  // namespace

TEST_CASE("an alarm on one rank makes all save and shrink at one step, however the ranks are staggered") {
  const unsigned seed = GENERATE(1U, 2U, 3U, 4U, 5U, 6U);
  const bool has_collectives = seed > 2;
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(3);
  std::array<Steps, 3> saved;
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.health = {.memory_interval_seconds = 0}, .micro_batch_size = 4});
    const auto gauge = std::make_shared<Gauge>();
    trainer.manager.track("gauge", state_of(TensorView{.data = &gauge->number, .device = gauge}));
    trainer.resume();
    std::mt19937 random(3 * seed + static_cast<unsigned>(trainer.rank));
    Steps& own = saved[static_cast<std::size_t>(trainer.rank)];
    while (own.empty()) {
      if (has_collectives) collective.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
      if (trainer.at.step == 9 && trainer.rank == static_cast<int>(seed % 3)) gauge->percent = 95;
      const Advice advice = trainer.step();
      if (advice.saved) own.push_back(trainer.at.step);
      expect(advice.micro_batch_size == (advice.saved ? 2 : 4));
    }
  });
  REQUIRE((saved[0] == saved[1] && saved[1] == saved[2]));
  if (has_collectives) CHECK((saved[0][0] == 10 || saved[0][0] == 11));
  CHECK(emergency_steps(temp.path) == saved[0]);
  CHECK_THAT(Store(temp.path).find("latest").metadata->reason,
             ContainsSubstring("rank " + std::to_string(seed % 3) + ": gauge memory is at 95"));
}

TEST_CASE("in an ordinary step, a trainer's thread does not touch the ranks' store") {
  const TempDir temp;
  MemoryJob job;
  static thread_local int calls = 0;
  job.on_call = [](int /*rank*/, const std::string& /*key*/) { ++calls; };
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.every = 1000, .every_seconds = 1000});
    trainer.resume();
    const int before = calls;
    trainer.step_to(200);
    expect(before > 0 && calls == before);
  });
}

TEST_CASE("rank 0's clock, and an operator's new major interval, hold for all ranks") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  const bool by_clock = GENERATE(true, false);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.every = by_clock ? 0 : 7, .every_seconds = by_clock ? 0.002 : 0});
    trainer.resume();
    if (trainer.rank == 0 && !by_clock) Store(temp.path).set_policy({.major_every = 20});
    while (trainer.at.step < 21) {
      collective.arrive_and_wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(1 + trainer.rank));
      trainer.step();
    }
    trainer.manager.close();
  });
  CHECK((by_clock ? live_steps(temp.path).size() > 3 : live_steps(temp.path) == Steps{7, 14, 20, 21}));
  check_ranks_resume_at(job, 2, temp.path, 21);
}

TEST_CASE("metrics are recorded from every rank or from rank 0 alone, and nobody hangs") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  const std::string when = GENERATE("on a saved step", "by all", "between epochs", "alone", "with shards");
  CAPTURE(when);
  std::string warnings;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path,
                        {.every = 2, .retention = {.keep_last = 1, .keep_best = 1, .best_metric = "score"}});
    std::vector<float> numbers(1);
    TensorView half = view(numbers);
    half.shard = {{2}, {trainer.rank}};
    if (when == "with shards") trainer.manager.track("half", state_of(half));
    trainer.resume();
    trainer.manager.start_epoch(trainer.at);
    trainer.step_to(when == "on a saved step" ? 2 : 3);
    if (when == "between epochs") trainer.at.next_epoch();
    collective.arrive_and_wait();
    if (trainer.rank == 0 || when == "by all") trainer.manager.record(trainer.at, {{"score", 0.5}});
    collective.arrive_and_wait();
    if (when == "between epochs") trainer.manager.start_epoch(trainer.at);
    if (when == "with shards") trainer.step();
    trainer.manager.wait();
    if (trainer.rank == 0) warnings = trainer.warnings.text();
  });
  if (when == "with shards") {
    CHECK_THAT(warnings,
               ContainsSubstring("step 3, with no checkpoint: score=0.5; call record on every rank"));
    return;
  }
  const CheckpointInfo best = Store(temp.path).find("best");
  CHECK(best.step == (when == "on a saved step" ? 2 : 3));
  CHECK(best.metadata->first_rank_only == (when == "alone"));
  check_ranks_resume_at(job, 2, temp.path, when == "alone" ? 2 : best.step);
}

TEST_CASE("out of memory on one rank ends the job with no partial checkpoint, and the restart takes less") {
  const TempDir temp;
  MemoryJob job;
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.every = 1});
    trainer.step_to(trainer.resume() + 2);
    trainer.manager.run_micro_batches(
        trainer.at, 16, [&](const MicroBatch&) { return trainer.rank == 1 ? throw std::bad_alloc() : 0.0; });
    trainer.step();
    trainer.manager.close();
  });
  CHECK_THAT(errors[0], ContainsSubstring("rank 1 has left"));
  CHECK_THAT(errors[1], ContainsSubstring("rank 1 is out of memory with micro-batches of 16"));
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    expect(trainer.resume() == 2 && trainer.is_whole() && trainer.manager.micro_batch_size() == 8);
  });
}
