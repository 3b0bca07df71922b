#include <barrier>

#include "health/out_of_memory.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_memory.hpp"

namespace {

const HealthOptions quick_cooldown{.cooldown_seconds = 0, .cooldown_steps = 10, .memory_interval_seconds = 0};

// `working` is what a step of `full_size` samples needs.
Advice step_on(simulated_memory::Card& card, ToyTrainer& trainer, double working, double others = 0) {
  constexpr std::int64_t full_size = 10;
  trainer.manager.run_micro_batches(trainer.at, full_size, [&](const MicroBatch& part) {
    const double share = static_cast<double>(part.size) / full_size;
    if (!card.run_step({.working = working * share, .others = others})) {
      card.empty_cache();
      throw std::bad_alloc();
    }
    return 0.0;
  });
  trainer.take_step();
  return trainer.manager.after_step(trainer.at);
}

struct CardTrainer : ToyTrainer {
  explicit CardTrainer(const fs::path& directory, std::int64_t size = 10,
                       HealthOptions health = quick_cooldown)
      : ToyTrainer(directory, {.health = std::move(health), .micro_batch_size = size}) {
    card->track_in(manager, card);
    resume();
  }

  // Returns the sizes that the run goes through.
  Steps run(int steps, double working, double others = 0) {
    Steps sizes{manager.micro_batch_size()};
    while (steps-- > 0) {
      const std::int64_t size = step_on(*card, *this, working, others).micro_batch_size;
      if (size != sizes.back()) sizes.push_back(size);
    }
    return sizes;
  }

  std::shared_ptr<simulated_memory::Card> card = std::make_shared<simulated_memory::Card>();
};

}  // namespace

TEST_CASE("a micro-batch that an alarm has halved comes back, also after a restart, and that step is saved") {
  const std::int64_t asked = GENERATE(10, 0, 64);
  const TempDir temp;
  {
    CardTrainer trainer(temp.path, asked);
    CHECK(trainer.run(100, 0.65) == Steps{asked, 5});
    CHECK(emergency_steps(temp.path) == Steps{1});
  }
  CardTrainer trainer(temp.path, asked);
  CHECK(trainer.run(100, 0.3) == Steps{5, asked});
  trainer.manager.wait();
  const Metadata last = Store(temp.path).find("latest").metadata.value_or(Metadata{});
  CHECK(std::pair(last.reason, last.micro_batch_size) == std::pair(std::string("micro-batch raised"), asked));
}

TEST_CASE("a micro-batch that has run out of memory never comes back") {
  const TempDir temp;
  {
    CardTrainer trainer(temp.path);
    CHECK(trainer.run(1, 0.8) == Steps{10, 5});
    CHECK(trainer.run(1, 1.3) == Steps{5, 3});
    trainer.manager.close();
  }
  CHECK(CardTrainer(temp.path).run(200, 0.1) == Steps{3, 5});
}

TEST_CASE("the micro-batch stays as it is for a neighbour, and if shrinking is switched off") {
  const bool is_neighbour = GENERATE(true, false);
  const TempDir temp;
  HealthOptions health = quick_cooldown;
  health.shrink_micro_batch = is_neighbour;
  CardTrainer trainer(temp.path, 10, health);
  trainer.run(5, 0.3);
  CHECK((is_neighbour ? trainer.run(50, 0.3, 0.37) : trainer.run(50, 0.65)) == Steps{10});
  CHECK(emergency_steps(temp.path) == Steps{6});
}

TEST_CASE("a loop that only reads the advice gets its whole batch back, also after a restart") {
  const TempDir temp;
  const auto size_after = [&](int steps, double working) {
    CardTrainer trainer(temp.path, 0);
    while (steps-- > 0) {
      trainer.card->run_step({.working = working});
      trainer.train_to(trainer.at.step + 1);
    }
    return trainer.manager.micro_batch_size();
  };
  CHECK(size_after(1, 0.65) == 2);
  CHECK(size_after(30, 0.1) == 0);
}

TEST_CASE(
    "the micro-batch comes back when steps have become smaller, and a peak that has passed is familiar") {
  const TempDir temp;
  CardTrainer trainer(temp.path);
  CHECK(trainer.run(50, 0.65) == Steps{10, 5});
  CHECK(trainer.run(50, 0.3) == Steps{5, 10});
  CHECK(trainer.run(1, 0.65) == Steps{10});
  CHECK(emergency_steps(temp.path) == Steps{1});
}

TEST_CASE("a neighbour that has left does not hide a later leak") {
  const TempDir temp;
  CardTrainer trainer(temp.path);
  trainer.run(5, 0.3);
  trainer.run(5, 0.3, 0.385);
  trainer.run(50, 0.3);
  for (int step = 0; step < 310; ++step) {
    trainer.card->run_step({.level = 0.3 + 0.001 * step});
    trainer.train_to(trainer.at.step + 1);
  }
  CHECK(emergency_steps(temp.path).back() > 300);
}

TEST_CASE("once memory has run out, the cache is emptied even beside a neighbour") {
  const TempDir temp;
  CardTrainer trainer(temp.path);
  trainer.run(5, 0.3);
  trainer.run(5, 0.3, 0.1);
  trainer.manager.run_micro_batches(trainer.at, 10, [&](const MicroBatch&) {
    return trainer.card->reserved() > 0.5 ? throw std::bad_alloc() : 0.0;
  });
  CHECK(trainer.manager.micro_batch_size() == 5);
}

TEST_CASE("fragments are not taken for a graph's pool") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.health = quick_cooldown});
  const auto card = std::make_shared<simulated_memory::Card>(
      simulated_memory::Allocator{.fragments = 0.3, .reserved = 0.97});
  card->track_in(trainer.manager, card);
  for (std::int64_t step = 1; step < 20; ++step) {
    card->run_step({.level = step < 10 ? 0.2 : 0.3, .working = 0.35});
    CHECK_FALSE(trainer.train_to(step).saved);
  }
}

TEST_CASE("ranks raise the micro-batch at one step, and only once all have room") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(3);
  std::array<Steps, 3> changes;
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path,
                        {.health = quick_cooldown, .micro_batch_size = 10, .overlap = true});
    const auto card = std::make_shared<simulated_memory::Card>();
    card->track_in(trainer.manager, card);
    trainer.resume();
    for (std::int64_t size = 10; trainer.at.step < 90;) {
      collective.arrive_and_wait();
      trainer.manager.before_update();
      const double working = trainer.rank == 1 && trainer.at.step < 40 ? 0.65 : 0.2;
      const std::int64_t next = step_on(*card, trainer, working).micro_batch_size;
      if (std::exchange(size, next) != next)
        changes.at(static_cast<std::size_t>(trainer.rank)).push_back(trainer.at.step);
    }
    expect(trainer.manager.micro_batch_size() == 10);
  });
  REQUIRE((changes[0] == changes[1] && changes[1] == changes[2] && changes[0].size() == 2));
  CHECK(changes[0][1] > 40);
}

TEST_CASE("out-of-memory errors are known by their words, also when they are nested") {
  const std::string words = GENERATE("CUDA driver error: out of memory", "HIP error: out of memory",
                                     "Triton Error [CUDA]: out of memory",
                                     "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
                                     "Traceback of TorchScript:\nRuntimeError: CUDA out of memory. Tried");
  const TempDir temp;
  ToyTrainer trainer(temp.path);
  trainer.manager.run_micro_batches(trainer.at, 8, [&](const MicroBatch& part) {
    try {
      return part.size > 2 ? throw std::runtime_error(words) : 0.0;
    } catch (...) {
      std::throw_with_nested(std::logic_error("the compiled function has failed"));
    }
  });
  CHECK(trainer.manager.micro_batch_size() == 2);
  CHECK_FALSE(says_out_of_memory("print(\"we may run out of memory\")"));
}
