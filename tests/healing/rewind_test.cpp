#include <random>
#include <thread>

#include "healing/support.hpp"
#include "support/simulated_store.hpp"

TEST_CASE("a divergence is rewound, and the window's data is left out without taking steps") {
  const TempDir temp;
  const bool overlap = GENERATE(false, true);
  PoisonedTrainer trainer(
      temp.path, rewinding({.every = 10, .retention = {.keep_last = 3}, .overlap = overlap}), usual_poison());
  trainer.bad_loss = GENERATE(50.0, std::nan(""));
  trainer.resume();
  while (!trainer.step().at) REQUIRE(trainer.at.step < 250);
  CHECK(trainer.at.step == 130);
  CHECK(trainer.is_intact());
  CHECK(trainer.damage == 0);
  CHECK_THAT(trainer.warnings.text(),
             ContainsSubstring("goes back to step-00000130, and leaves out batches 35 to 65 of epoch 1"));
  trainer.step_to(400);
  trainer.manager.close();
  CHECK(trainer.left_out() == usual_window());
  CHECK(count_events(temp.path, "rewound") == 1);
  CHECK(Store(temp.path).status().finished);
  CHECK(std::ranges::any_of(Store(temp.path).list(true), [](const auto& it) { return !it.live; }));
}

TEST_CASE("without the option, or without a lasting divergence, nothing is rewound") {
  const TempDir temp;
  CHECK(PoisonedTrainer(temp / "off", {.every = 10}, usual_poison()).finish().empty());

  ToyTrainer trainer(temp / "on", rewinding({.every = 500}));
  trainer.resume();
  std::mt19937 random(7);
  std::normal_distribution noise(0.0, 0.05);
  while (trainer.at.step < 10'000) {
    trainer.take_step();
    const auto step = static_cast<double>(trainer.at.step);
    const double level = trainer.at.step > 6000 ? 0.4 : 0, odd = trainer.at.step % 1700 == 0 ? 30 : 0;
    const double loss = 2 + 3 * std::exp(-step / 500) + level + odd + noise(random);
    REQUIRE_FALSE(trainer.manager.after_step(trainer.at, {.loss = loss}).at);
  }
  trainer.manager.close();
  CHECK(count_events(temp / "on", "spike") > 0);
  CHECK(count_events(temp / "on", "diverged") == 0);
}

TEST_CASE("a window may span epochs, and a run may have several") {
  const TempDir temp;
  Batches expected = batches_from(186, 216);
  expected.merge(batches_from(331, 361));
  CHECK(PoisonedTrainer(temp.path, rewinding(), {195, 340}).finish(500) == expected);
  for (const std::int64_t step : {300, 180, 170}) {
    Store(temp.path).rollback(std::to_string(step));
    CHECK(PoisonedTrainer(temp.path, {.every = 10}, {}).finish(500) == expected);
  }
}

TEST_CASE("if the loss diverges there again, the window doubles") {
  const TempDir temp;
  const Batches poison = batches_from(144, 175);
  const Batches left_out = PoisonedTrainer(temp.path, rewinding(), poison).finish();
  CHECK(std::ranges::includes(left_out, poison));
  CHECK(left_out == batches_from(125, 187));
  CHECK(count_events(temp.path, "rewound") == 2);
}

TEST_CASE("bad data that goes on past the window doubles it, although the loss would come back") {
  const TempDir temp;
  const bool is_killed = GENERATE(false, true);
  // The loss is up only while the bad batches last, which is for 20 more after the first window.
  const Batches poison = batches_from(144, 185);
  const auto train = [&](std::int64_t last) {
    PoisonedTrainer trainer(temp.path, rewinding({.every = 1}), poison);
    trainer.resume();
    while (trainer.at.step < last || count_events(temp.path, "skipped") == 0) {
      if (trainer.at.step > 0 && !poison.contains(trainer.last_batch())) trainer.damage = 0;
      trainer.step();
    }
    return trainer.left_out();
  };
  if (is_killed) train(138);
  CHECK(std::ranges::includes(train(300), poison));
  CHECK(count_events(temp.path, "rewound") == 2);
}

TEST_CASE("after three tries the run stops with an error that names the last good checkpoint") {
  const TempDir temp;
  const auto finish = [&] {
    PoisonedTrainer(temp.path, rewinding({.every = 10, .retention = {.keep_last = 3}}),
                    batches_from(144, 900))
        .finish();
  };
  const std::string error = error_from(ErrorCode::invalid_state, finish);
  CHECK_THAT(error, ContainsSubstring("diverged again after 3 rewinds"));
  const std::string id =
      error.substr(error.rfind("/step-") + 1, error.find(", and `ckpt") - error.rfind("/step-") - 1);
  CHECK(Store(temp.path).open(id).state().at("damage").as<std::int64_t>() == 0);
  CHECK_FALSE(Store(temp.path).status().finished);

  // A restart does not get three more.
  CHECK_THAT(error_from(ErrorCode::invalid_state, finish), ContainsSubstring("after 3 rewinds"));
  CHECK(count_events(temp.path, "rewound") == 3);
}

TEST_CASE("a rewind with no checkpoint from before the spike is an error") {
  const TempDir temp;
  PoisonedTrainer trainer(temp.path, rewinding({.every = 1000}), usual_poison());
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.finish(); }),
             ContainsSubstring("no good checkpoint from before that"));
}

TEST_CASE("a step that ignores a rewind or a skip throws") {
  const TempDir temp;
  PoisonedTrainer trainer(temp.path, rewinding(), usual_poison());
  const bool follows_rewind = GENERATE(false, true);
  trainer.resume();
  trainer.follows = follows_rewind;
  while (!trainer.step().at) REQUIRE(trainer.at.step < 250);
  trainer.follows = false;
  CHECK_THAT(
      error_from(ErrorCode::invalid_state, [&] { trainer.step_to(400); }),
      ContainsSubstring(follows_rewind ? "leaves out batches 35 to 65" : "has been rewound from step"));
  CHECK(Store(temp.path).find("latest").step == 130);
}

TEST_CASE("a run that ends in NaN has diverged, and its next start rewinds it") {
  const TempDir temp;
  {
    PoisonedTrainer trainer(temp.path, rewinding(), usual_poison());
    trainer.bad_loss = std::nan("");
    CHECK(trainer.finish(150).empty());
  }
  CHECK(count_events(temp.path, "diverged") == 1);
  CHECK(PoisonedTrainer(temp.path, rewinding(), usual_poison()).finish(150) == usual_window());
}

TEST_CASE("ranks rewind together, also when only rank 0 sees the loss") {
  const TempDir temp;
  MemoryJob job;
  const bool overlap = GENERATE(false, true);
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    const Options options = RankTrainer::with(ranks, rewinding({.every = 10, .overlap = overlap}));
    PoisonedTrainer trainer(temp.path, options, usual_poison());
    if (ranks->rank() > 0) trainer.bad_loss = 2;
    expect(trainer.finish() == usual_window());
    expect(trainer.damage == 0 && trainer.at.rank == ranks->rank());
  });
  CHECK(count_events(temp.path, "rewound") == 1);
}

TEST_CASE("cut off at any moment of a rewind, a run ends as one that was not", "[exhaustive]") {
  Options options = orderly(rewinding({.every = 20, .retention = {.keep_last = 3}}));
  options.log_every = 1;
  std::vector<std::unique_ptr<SimulatedFileSystem>> images;
  std::mt19937 random(1);
  std::mutex mutex;
  SimulatedFileSystem disk;
  PoisonedTrainer trainer(context_on(disk), options, usual_poison());
  trainer.resume();
  trainer.step_to(139);
  // A killed process loses no write. The event log is never synced, so a power cut may lose its losses.
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    const std::scoped_lock guard(mutex);
    if (operation.changes) images.push_back(disk.after_power_cut(random, 1.0));
  };
  while (trainer.left_out().empty() || trainer.at.step < 161) trainer.step();
  trainer.manager.close();
  REQUIRE(images.size() > 100);

  for (const auto& image : images) {
    PoisonedTrainer again(context_on(*image), options, usual_poison());
    REQUIRE(again.finish(260) == usual_window());
    REQUIRE(again.damage == 0);
  }
}

TEST_CASE("a checkpoint is not committed before the losses that led to it are logged") {
  struct SlowLog : SimulatedFileSystem {
    std::uint64_t append_lines(const Path& path, std::string_view text) override {
      if (text.find("step_seconds") != std::string_view::npos)
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      return SimulatedFileSystem::append_lines(path, text);
    }
  };
  Options options = orderly(rewinding({.every = 20}));
  options.log_every = 1;
  options.async = GENERATE(false, true);
  if (options.async) options.overlap = GENERATE(false, true);
  const int world_size = GENERATE(1, 2);
  SlowLog disk;
  std::unique_ptr<SimulatedFileSystem> killed;
  MemoryJob job, next_job;
  run_ranks(job, world_size, [&](const RankPtr& ranks) {
    PoisonedTrainer trainer(context_on(disk), RankTrainer::with(ranks, options), usual_poison());
    trainer.resume();
    trainer.step_to(140);
    trainer.manager.wait();
    std::mt19937 random(1);
    if (ranks->rank() == 0) killed = disk.after_power_cut(random, 1.0);
  });

  // The next start sees the spike only if it knows what the loss used to be.
  run_ranks(next_job, world_size, [&](const RankPtr& ranks) {
    PoisonedTrainer again(context_on(*killed), RankTrainer::with(ranks, options), usual_poison());
    expect(again.finish(260) == usual_window());
  });
}

TEST_CASE("rewind needs losses") {
  const TempDir temp;
  CHECK_THAT(
      error_from(ErrorCode::invalid_argument, [&] { Manager(temp.path, rewinding({.log_every = 0})); }),
      ContainsSubstring("log_every=0"));
  ToyTrainer trainer(temp.path, rewinding({}));
  while (trainer.at.step < 1000) {
    trainer.take_step();
    trainer.manager.after_step(trainer.at);
  }
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("gets no loss"));
}
