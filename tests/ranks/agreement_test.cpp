#include <barrier>
#include <random>

#include "base/scope_exit.hpp"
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

// Also holds one element of a sharded tensor, and is resumed.
struct ShardedTrainer : RankTrainer {
  ShardedTrainer(const RankPtr& ranks, const fs::path& directory, bool is_staged = true)
      : RankTrainer(
            ranks, directory,
            {.retention = {.keep_last = 1, .keep_best = 1, .best_metric = "score"}, .async = is_staged}) {
    TensorView shard = view(part);
    shard.shard = {{ranks->world_size()}, {rank}};
    manager.track("shard", state_of(shard));
    resume();
  }

  void step_with_shard_to(std::int64_t last) {
    while (at.step < last) {
      part[0] = static_cast<float>(100LL * rank + at.step + 1);
      step();
    }
  }

  std::vector<float> part = std::vector<float>(1);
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

TEST_CASE("a vote from before a resume is dropped, and holds up no later one") {
  MemoryJob job;
  std::barrier meet(2);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    Team team({ranks->rank(), 2}, 60);
    team.connect(ranks);
    StepVote vote(team);
    vote.restart(team.is_leader() ? 100 : 105);
    meet.arrive_and_wait();
    if (team.is_leader()) expect(vote.settle(101, {.alarm = "old"}) == Proposal{});
    meet.arrive_and_wait();
    vote.restart(10);
    std::vector<Proposal> granted;
    for (const std::int64_t step : {11, 12, 13}) {
      meet.arrive_and_wait();
      const Proposal result = vote.settle(step, {.stop = step == 11 && team.is_leader() ? "new" : ""});
      if (result != Proposal{}) granted.push_back(result);
    }
    meet.arrive_and_wait();
    expect(granted == std::vector{Proposal{.stop = "rank 0: new"}});
  });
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

TEST_CASE("shards are saved for a record that the other ranks reach only after rank 0 has gone on") {
  const std::string next = GENERATE("a step", "wait", "record", "start_epoch", "close", "destructor");
  const bool is_staged = next != "a step" || GENERATE(true, false);
  CAPTURE(next, is_staged);
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(3);
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    ShardedTrainer trainer(ranks, temp.path, is_staged);
    const ScopeExit leave([&] { collective.arrive_and_drop(); });
    Manager& manager = trainer.manager;
    const auto record = [&] {
      manager.record(trainer.at, {{"score", 0.5}});
      if (next == "record") manager.record(trainer.at, {{"other", 1}});
      if (next == "wait") manager.wait();
      if (next == "a step") trainer.step_with_shard_to(5);
    };
    trainer.step_with_shard_to(3);
    if (trainer.rank == 0) {
      record();
      Store(temp.path).prune();
    }
    collective.arrive_and_wait();
    if (trainer.rank != 0) record();
    if (next == "start_epoch") manager.start_epoch(trainer.at);
    if (next != "destructor") manager.close();
    expect(trainer.warnings.text().empty());
  });
  CHECK(steps_of(Store(temp.path).list(true)) == (next == "a step" ? Steps{3, 5} : Steps{3}));
  const CheckpointInfo best = Store(temp.path).find("best");
  CHECK(best.metadata->reason == "metrics recorded");
  CHECK(best.metadata->metrics.contains("other") == (next == "record"));
  if (next == "a step") Store(temp.path).rollback("3");
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    ShardedTrainer trainer(ranks, temp.path);
    expect(trainer.at.step == 3 && trainer.is_whole() &&
           trainer.part[0] == static_cast<float>(trainer.count));
  });
}

TEST_CASE("a record of shards on rank 0 alone leaves nothing behind, and holds up no later call") {
  const std::string next = GENERATE("a step", "save", "start_epoch", "close", "destructor");
  const bool is_staged = next != "a step" || GENERATE(true, false);
  CAPTURE(next, is_staged);
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    ShardedTrainer trainer(ranks, temp.path, is_staged);
    const ScopeExit leave([&] { collective.arrive_and_drop(); });
    trainer.step_with_shard_to(3);
    if (trainer.rank == 0) {
      trainer.manager.record(trainer.at, {{"score", 0.5}});
      trainer.manager.wait();
    }
    collective.arrive_and_wait();
    if (next == "a step") trainer.step();
    if (next == "save") trainer.manager.save(trainer.at);
    if (next == "start_epoch") trainer.manager.start_epoch(trainer.at);
    if (next != "destructor") trainer.manager.close();
    expect(trainer.warnings.text().empty() == (trainer.rank != 0 || next != "a step"));
  });
  const Store store(temp.path);
  CHECK(steps_of(store.list(true)) == (next == "destructor" ? Steps{} : Steps{next == "a step" ? 4 : 3}));
  for (const CheckpointInfo& info : store.list())
    CHECK(info.metadata->metrics.contains("score") == (info.step == 3));
}

TEST_CASE("every rank refuses a second resume after a step with no checkpoint, and can then save") {
  const TempDir temp;
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    trainer.step_to(trainer.resume() + 1);
    try {
      trainer.resume();
      expect(false);
    } catch (const Error& error) {
      expect(error.code() == ErrorCode::invalid_state);
    }
    trainer.manager.close();
  });
  check_ranks_resume_at(job, 2, temp.path, 1);
}
