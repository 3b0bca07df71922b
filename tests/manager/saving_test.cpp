#include <cmath>

#include "support/process.hpp"
#include "support/toy_trainer.hpp"

TEST_CASE("a checkpoint holds the position, the loss and the time") {
  const TempDir temp;
  const Timestamp before = system_time();
  ToyTrainer trainer(temp.path, {.every = 2});
  trainer.train_to(3);
  trainer.at.next_epoch();
  trainer.take_step();
  CHECK(trainer.manager.after_step(trainer.at, {.loss = 0.1, .metrics = {{"lr", INFINITY}}}).saved);
  trainer.manager.wait();
  const CheckpointInfo info = Store(temp.path).find("latest");
  const Metadata metadata = info.metadata.value_or(Metadata{});
  CHECK(metadata.at == Progress{4, 1, 1, 16, 4});
  CHECK(metadata.loss == 0.1);
  CHECK(metadata.metrics == Metrics{{"lr", INFINITY}});
  CHECK((before <= metadata.timestamp && metadata.timestamp <= system_time()));
  CHECK(info.parent == "step-00000002");
}

TEST_CASE("steps, seconds and majors trigger saves in any mix") {
  const TempDir temp;
  double seconds = 0;
  ToyTrainer trainer(Context{temp.path}, {.every = 10, .every_seconds = 60, .retention = {.major_every = 25}},
                     100, {.seconds = [&] { return seconds; }, .root = ToyTrainer::quiet_machine()});
  trainer.train_to(12);
  seconds = 61;
  trainer.train_to(31);
  trainer.manager.close();
  CHECK(live_steps(temp.path) == Steps{10, 13, 20, 25, 30, 31});
  CHECK(Store(temp.path).find("25").metadata.value_or(Metadata{}).kind == Kind::major);
}

TEST_CASE("an epoch's save is taken at its start, or else with its first step") {
  const TempDir temp;
  const bool announces = GENERATE(true, false);
  ToyTrainer trainer(temp.path, {.every_epochs = 2});
  for (; trainer.at.epoch < 5; trainer.at.next_epoch()) {
    if (announces) trainer.manager.start_epoch(trainer.at);
    trainer.train_to(trainer.at.step + 3);
  }
  trainer.manager.close(trainer.at);
  CHECK(live_steps(temp.path) == (announces ? Steps{6, 12, 15} : Steps{7, 13, 15}));
  CHECK(Store(temp.path).find("latest").metadata.value_or(Metadata{}).at == Progress{15, 5, 0, 60, 0});
}

TEST_CASE("only close saves the last step, and only if it is unsaved") {
  const TempDir temp;
  ToyTrainer(temp.path, {.every = 5}).train_to(7);
  CHECK(live_steps(temp.path) == Steps{5});
  train(temp.path, 7, {.every = 5});
  train(temp.path, 7, {.every = 5});
  train(temp.path, 10, {.every = 5});
  CHECK(live_steps(temp.path) == Steps{5, 7, 10});
}

TEST_CASE("a save is unaffected by any change after it returns") {
  const TempDir temp;
  std::int64_t counter = 0;
  Options options = GENERATE(Options{}, Options{.async = false}, Options{.max_staging_bytes = 1000});
  options.every = 1;
  {
    ToyTrainer trainer(temp.path, options, 1'000'000);
    trainer.manager.track("counter", state_of(counter));
    for (counter = 1; counter <= 4; ++counter) {
      trainer.train_to(counter);
      std::ranges::fill(trainer.weights, -1);
    }
  }
  for (const CheckpointInfo& info : Store(temp.path).list()) {
    const Checkpoint checkpoint = Store(info.path).open();
    std::vector<float> weights(1'000'000);
    checkpoint.read_into(checkpoint.state().at("model").as<Map>().at("weights").as<SavedTensor>(),
                         view(weights));
    CHECK((weights == ToyTrainer::weights_at(info.step, weights.size())));
    CHECK(checkpoint.state().at("counter") == Value(info.step));
  }
  CHECK(live_steps(temp.path).size() == 4);
}

TEST_CASE("a second save at one step gets a new id, and can be forced to be major") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1});
  trainer.train_to(1);
  trainer.manager.wait();
  const auto first = contents_of(temp / "step-00000001");
  trainer.manager.save(trainer.at, {.major = true});
  trainer.manager.close();
  const CheckpointInfo second = Store(temp.path).find("1");
  CHECK(second.id == "step-00000001-2");
  CHECK(second.metadata.value_or(Metadata{}).kind == Kind::major);
  CHECK(second.metadata.value_or(Metadata{}).loss == 1.0);
  CHECK(contents_of(temp / "step-00000001") == first);
}

TEST_CASE("record attaches to the step's checkpoint, and saves one if there is none") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 2});
  trainer.train_to(2);
  const Progress earlier = trainer.at;
  trainer.manager.record(trainer.at, {{"val", 0.5}});
  trainer.train_to(3);
  trainer.manager.record(trainer.at, {{"val", 0.4}});
  trainer.manager.record(earlier, {{"bleu", 7}});
  error_from(ErrorCode::not_found, [&] { trainer.manager.record({.step = 1}, {{"val", 1}}); });
  trainer.manager.close();
  const auto infos = Store(temp.path).list();
  REQUIRE(steps_of(infos) == Steps{2, 3});
  CHECK(infos[0].metadata.value_or(Metadata{}).metrics == Metrics{{"bleu", 7}, {"val", 0.5}});
  CHECK(infos[1].metadata.value_or(Metadata{}).metrics == Metrics{{"val", 0.4}});
}

TEST_CASE("a store with checkpoints is not reused by accident") {
  const TempDir temp;
  train(temp.path, 10, {.every = 5});
  ToyTrainer trainer(temp.path, {.every = 5});
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.train_to(1); }),
             ContainsSubstring("resume()"));
  trainer.resume();
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.manager.save({.step = 9}); }),
             ContainsSubstring("roll back"));
  CHECK(live_steps(temp.path) == Steps{5, 10});
}

TEST_CASE("bad options and names are refused before anything is made") {
  const TempDir temp;
  for (const Options& options :
       {Options{.every = -1}, Options{.every_seconds = NAN}, Options{.retention = {.keep_last = -2}},
        Options{.health = {.memory_threshold = 90}}, Options{.health = {.signals = {SIGKILL}}}}) {
    error_from(ErrorCode::invalid_argument, [&] { Manager(temp / "run", options); });
  }
  CHECK_FALSE(fs::exists(temp / "run"));
  ToyTrainer trainer(temp / "run");
  for (const char* name : {"", "rng", "a.b", "model"}) {
    error_from(ErrorCode::invalid_argument, [&] { trainer.manager.track(name, state_of(trainer.weights)); });
  }
  trainer.manager.close();
  error_from(ErrorCode::invalid_state, [&] { trainer.train_to(1); });
}

TEST_CASE("an epoch's save follows what the trainer does after record") {
  const TempDir temp;
  int scheduler_steps = 0;
  ToyTrainer trainer(temp.path, {.every_epochs = 1});
  trainer.manager.track("scheduler", state_of(scheduler_steps));
  trainer.train_to(3);
  trainer.at.next_epoch();
  trainer.manager.record(trainer.at, {{"val", 1}});
  ++scheduler_steps;
  if (GENERATE(true, false)) trainer.manager.start_epoch(trainer.at);
  trainer.manager.close();
  CHECK(live_steps(temp.path) == Steps{3, 3});
  CHECK(Store(temp.path).open().state().at("scheduler") == Value(1));
}
