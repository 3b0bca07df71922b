#include <cmath>
#include <random>

#include "support/toy_trainer.hpp"

TEST_CASE("a new directory resumes at zero, unless a checkpoint is required") {
  const TempDir temp;
  ToyTrainer trainer(temp / "a/new run é");
  error_from(ErrorCode::not_found, [&] { trainer.resume({.required = true}); });
  CHECK(trainer.manager.resume() == Progress{});
}

TEST_CASE("the trainer's own values come back") {
  struct Own {
    double best = 0;
    std::uint64_t seed = 0;
    bool flag = false;
    std::string name;
    std::vector<int> history;
    std::mt19937 engine{1};
    std::normal_distribution<double> normal;
    bool operator==(const Own&) const = default;
  };
  const TempDir temp;
  const auto open = [&](Own& own) {
    Manager manager(temp.path);
    int number = 0;
    for (const auto& state : {state_of(own.best), state_of(own.seed), state_of(own.flag), state_of(own.name),
                              state_of(own.history), state_of(own.engine), state_of(own.normal)}) {
      manager.track(std::to_string(number++), state);
    }
    return manager;
  };
  Own saved{-HUGE_VAL, UINT64_MAX, true, "é\xff", {1, -2}, std::mt19937(5), {}};
  saved.normal(saved.engine);
  open(saved).save({.step = 1});
  Own restored;
  open(restored).resume();
  CHECK(restored == saved);
}

TEST_CASE("every mismatch is listed before anything is changed") {
  const TempDir temp;
  std::vector<float> a(4, 1), b(4, 2), c(4, 3), d(4, 4), e(4, 5), wide(5);
  std::int64_t count = 300;
  {
    Manager manager(temp.path);
    manager.track(
        "model",
        state_of(Map{{"a", view(a)}, {"b", view(b)}, {"c", view(c)}, {"d", view(d)}, {"e", view(e)}}));
    manager.track("count", state_of(count));
    manager.save({.step = 1});
  }
  std::ranges::fill(a, 0);
  std::int8_t narrow = 0;
  TensorView as_integers = view(c);
  as_integers.dtype = DType::int32;
  Manager manager(temp.path);
  manager.track(
      "model",
      state_of(Map{{"a", view(a)}, {"b", view(wide)}, {"c", as_integers}, {"e", view(a)}, {"new", view(d)}}));
  manager.track("count", state_of(narrow));
  manager.track("extra", state_of(count));
  const std::string message = error_from(ErrorCode::mismatch, [&] { manager.resume(); });
  for (const char* line :
       {"model.b is float32[4] in the checkpoint and float32[5] here",
        "model.c is float32[4] in the checkpoint and int32[4] here", "model.d is only in the checkpoint",
        "model.e is tied to model.a", "model.new is not in the checkpoint", "count does not fit: 300",
        "extra is not in the checkpoint"}) {
    CHECK_THAT(message, ContainsSubstring(line));
  }
  CHECK(a == std::vector<float>(4, 0));
  error_from(ErrorCode::invalid_state, [&] { manager.save({.step = 2}); });
}

TEST_CASE("resume passes over damaged and half-written checkpoints, and says so") {
  const TempDir temp;
  train(temp.path, 5, {.every = 1});
  fs::remove(temp / "step-00000005/manifest.json");
  damage_data(temp / "step-00000004");
  fs::resize_file(temp / "step-00000003/rank-00000.data", 30);
  flip_bit(temp / "step-00000002/manifest.json", 100);
  {
    ToyTrainer trainer(temp.path, {.every = 1});
    CHECK(trainer.resume() == 1);
    CHECK(trainer.is_intact());
    for (const char* words :
         {"step-00000005: it is incomplete", "step-00000004, which is damaged: the tensor model.weights",
          "step-00000003, which is damaged: rank-00000.data has 30 bytes",
          "step-00000002, which is damaged: manifest.json"}) {
      CHECK_THAT(trainer.warnings.text(), ContainsSubstring(words));
    }
    CHECK(Store(temp.path).find("4").status == Status::damaged);
    trainer.train_to(2);
  }
  CHECK(resumed_step(temp.path) == 2);
}

TEST_CASE("with every checkpoint damaged, resume throws and nothing can be saved") {
  const TempDir temp;
  train(temp.path, 2, {.every = 1});
  for (const char* id : {"step-00000001", "step-00000002"}) damage_data(temp / id);
  ToyTrainer trainer(temp.path);
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { trainer.resume(); }),
             ContainsSubstring("no good checkpoint"));
  error_from(ErrorCode::invalid_state, [&] { trainer.manager.save({.step = 3}); });
  trainer.manager.close();
  CHECK(live_steps(temp.path) == Steps{1, 2});
}

TEST_CASE("resume passes over NaN, which then leaves the line") {
  const TempDir temp;
  {
    ToyTrainer trainer(temp.path, {.every = 1});
    trainer.train_to(2);
    trainer.weights[7] = NAN;
    trainer.manager.save({.step = 5});
    trainer.weights[7] = 0;
    trainer.manager.save({.step = 6}, {.loss = INFINITY});
  }
  CHECK(ToyTrainer(temp.path).resume({.accept_unhealthy = true}) == 6);
  CHECK(resumed_step(temp.path) == 2);
  CHECK(live_steps(temp.path) == Steps{1, 2, 5, 6});
  train(temp.path, 3, {});
  CHECK(live_steps(temp.path) == Steps{1, 2, 3});
  CHECK(Store(temp.path).list(true).size() == 5);
}

TEST_CASE("only and skip choose what is restored") {
  const TempDir temp;
  std::vector<float> body(2, 1), head(2, 2);
  int counter = 3;
  const auto open = [&](const fs::path& directory) {
    Manager manager(directory);
    manager.track("model", state_of(Map{{"body", view(body)}, {"head", view(head)}}));
    manager.track("counter", state_of(counter));
    return manager;
  };
  open(temp / "base").save({.step = 9});
  const auto restored = [&](const char* name, const ResumeOptions& options) {
    body[0] = head[0] = 0;
    counter = 0;
    const std::int64_t step = open(temp / name).resume(options).step;
    return std::tuple(step, body[0], head[0], counter);
  };
  CHECK(restored("base", {.only = {"model"}}) == std::tuple(9, 1, 2, 0));
  CHECK(restored("base", {.only = {"model.head", "counter"}}) == std::tuple(9, 0, 2, 3));
  CHECK(restored("base", {.skip = {"model.head", "rng"}}) == std::tuple(9, 1, 0, 3));
  CHECK_THAT(error_from(ErrorCode::mismatch, [&] { restored("base", {.skip = {"model.haed"}}); }),
             ContainsSubstring("model.haed"));

  SECTION("init_from gives weights to an empty store, and nothing to one that has its own") {
    const ResumeOptions options{.init_from = temp / GENERATE("base", "base/step-00000009"),
                                .skip = {"model.head"}};
    CHECK(restored("tuned", options) == std::tuple(0, 1, 0, 0));
    body[0] = head[0] = 7;
    open(temp / "tuned").save({.step = 1});
    CHECK(restored("tuned", options) == std::tuple(1, 7, 7, 0));
    error_from(ErrorCode::not_found, [&] { restored("other", {.init_from = temp / "nowhere"}); });
  }
}

TEST_CASE("the stored config is readable before track, and differences are logged") {
  const TempDir temp;
  const Value config = Map{{"width", 64}, {"lr", 0.1}};
  CHECK(Manager(temp.path).stored_config().is_none());
  train(temp.path, 1, {.config = config});
  train(temp.path, 2, {});
  CHECK(Manager(temp.path).stored_config() == config);
  ToyTrainer trainer(temp.path, {.config = Map{{"width", 64}, {"lr", 0.2}}});
  trainer.resume();
  CHECK(trainer.warnings.text() == "config.lr was 0.1 and is now 0.2\n");
  error_from(ErrorCode::invalid_state, [&] { trainer.manager.track("late", state_of(trainer.weights)); });
}

TEST_CASE("a second resume with no checkpoint is refused after a step, and harmless before one") {
  const bool has_weights = GENERATE(false, true);
  const TempDir temp;
  train(temp / "base", 9, {});
  const ResumeOptions options{.init_from = has_weights ? temp / "base" : fs::path()};
  ToyTrainer trainer(temp / "run", {.every = 100});
  CHECK(trainer.resume(options) == 0);
  trainer.manager.start_epoch(trainer.at);
  CHECK(trainer.resume(options) == 0);
  trainer.train_to(1);
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(options); }),
             ContainsSubstring("has no checkpoint to go back to"));
  CHECK(trainer.is_intact());

  trainer.manager.save(trainer.at);
  trainer.train_to(2);
  CHECK(trainer.resume(options) == 1);
  CHECK(trainer.is_intact());
}

TEST_CASE("a resume does not call half a first step step 0") {
  const TempDir temp;
  ToyTrainer trainer(temp.path);
  trainer.resume();
  trainer.manager.run_micro_batches(trainer.at, 4, [](const MicroBatch&) { return 0.0; });
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.resume(); }),
             ContainsSubstring("has no checkpoint to go back to"));
}
