#include "support/toy_trainer.hpp"

namespace {

// This trainer's weights change only in the update, and its buffer changes in every forward pass.
struct OverlappedTrainer {
  explicit OverlappedTrainer(const fs::path& directory, Options options = {.every = 1, .overlap = true})
      : manager(directory, quiet(std::move(options))) {
    TensorView steady = view(weights);
    steady.steady = true;
    manager.track("model", state_of(Map{{"weights", steady}, {"buffer", view(buffer)}}));
    at = manager.resume();
  }

  Options quiet(Options options) {
    options.health.enabled = false;
    options.log = warnings.logger();
    return options;
  }

  void update() {
    at.advance();
    std::ranges::fill(weights, static_cast<float>(at.step));
  }

  void step() {
    ++buffer[0];
    manager.before_update();
    update();
    manager.after_step(at);
  }

  Warnings warnings;
  std::vector<float> weights = std::vector<float>(1'000'000);
  std::vector<float> buffer{0};
  Manager manager;
  Progress at;
};

bool holds_its_step(const fs::path& directory, std::int64_t step) {
  const Checkpoint checkpoint = Store(directory).open(std::to_string(step));
  const Map model = checkpoint.load(checkpoint.state().at("model")).as<Map>();
  return std::ranges::all_of(model, [&](const Map::Entry& it) {
    const auto& tensor = it.second.as<TensorView>();
    const std::span numbers(static_cast<const float*>(tensor.data),
                            static_cast<std::size_t>(tensor.shape[0]));
    return std::ranges::count(numbers, static_cast<float>(step)) == tensor.shape[0];
  });
}

}  // namespace

TEST_CASE("overlapped saves hold exactly their step, also the one that a destructor ends") {
  const TempDir temp;
  {
    OverlappedTrainer trainer(temp.path);
    while (trainer.at.step < 6) trainer.step();
    ++trainer.buffer[0];
    CHECK(trainer.warnings.text().empty());
  }
  REQUIRE(live_steps(temp.path) == Steps{1, 2, 3, 4, 5, 6});
  for (const std::int64_t step : live_steps(temp.path)) CHECK(holds_its_step(temp.path, step));
}

TEST_CASE("a step that skips before_update fails that save, whichever call comes next", "[racy]") {
  const std::string next = GENERATE("after_step", "save", "record", "close");
  const TempDir temp;
  OverlappedTrainer trainer(temp.path);
  trainer.step();
  ++trainer.buffer[0];
  trainer.update();
  Manager& manager = trainer.manager;
  CHECK_THAT(error_from(ErrorCode::invalid_state,
                        [&] {
                          if (next == "after_step") manager.after_step(trainer.at);
                          if (next == "save") manager.save(trainer.at);
                          if (next == "record") manager.record(trainer.at, {{"score", 1}});
                          if (next == "close") manager.close(trainer.at);
                        }),
             ContainsSubstring("step 1 was not saved: the next step did not call before_update()"));
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{2});
  CHECK(holds_its_step(temp.path, 2));
}

TEST_CASE("a steady tensor that changes too early is named, and that save is not committed", "[racy]") {
  const TempDir temp;
  OverlappedTrainer trainer(temp.path);
  trainer.step();
  trainer.weights.back() = -1;
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.step(); }),
             ContainsSubstring("model.weights changed"));
  CHECK(live_steps(temp.path) == Steps{2});
}

TEST_CASE("with overlap, save() and a save that is streamed still let the state change at once") {
  const bool is_streamed = GENERATE(false, true);
  const TempDir temp;
  OverlappedTrainer trainer(temp.path, is_streamed
                                           ? Options{.every = 1, .overlap = true, .max_staging_bytes = 0}
                                           : Options{.overlap = true});
  trainer.step();
  if (!is_streamed) trainer.manager.save(trainer.at);
  trainer.update();
  trainer.manager.wait();
  CHECK(holds_its_step(temp.path, 1));
}
