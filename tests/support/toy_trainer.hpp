#pragma once

#include "api/access.hpp"
#include "support/basics.hpp"
#include "trainer/run.hpp"

namespace ckpt::internal {}
using namespace ckpt;
using namespace ckpt::internal;

inline TensorView view(std::vector<float>& numbers) {
  return {.data = numbers.data(), .shape = {std::ssize(numbers)}};
}

// A trainer with raw buffers, whose weights tell which step they are from.
struct ToyTrainer {
  explicit ToyTrainer(const fs::path& directory, Options options = {}, std::size_t size = 100)
      : ToyTrainer(Context{directory}, std::move(options), size) {}

  // With the real machine's memory left out, so that a busy host raises no alarm in a test.
  ToyTrainer(Context context, Options options, std::size_t size = 100,
             Machine machine = {.root = quiet_machine()})
      : weights(weights_at(0, size)),
        manager(open(std::move(context), std::move(options), std::move(machine))) {
    manager.track("model", state_of(Map{{"weights", view(weights)}}));
  }

  static std::vector<float> weights_at(std::int64_t step, std::size_t size = 100) {
    std::vector<float> weights(size);
    for (std::size_t i = 0; i < size; ++i)
      weights[i] = static_cast<float>(step) + 1.0F / static_cast<float>(i + 3);
    return weights;
  }

  static fs::path quiet_machine() { return fs::path(TEST_SOURCE_DIR) / "fixtures/quiet_machine"; }

  void take_step() {
    at.advance(4);
    std::ranges::copy(weights_at(at.step, weights.size()), weights.begin());
  }

  Advice train_to(std::int64_t step) {
    Advice advice;
    while (at.step < step) {
      take_step();
      advice = manager.after_step(at, {.loss = 1.0 / static_cast<double>(at.step)});
    }
    return advice;
  }

  std::int64_t resume(const ResumeOptions& options = {}) {
    at = manager.resume(options);
    return at.step;
  }

  bool is_intact() const { return weights == weights_at(at.step, weights.size()); }

  Manager open(Context context, Options options, Machine machine) {
    context.log = Log(warnings.logger());
    return Access::make<Manager>(
        std::make_unique<Run>(std::move(context), std::move(options), std::move(machine)));
  }

  Warnings warnings;
  std::vector<float> weights;
  Progress at;
  Manager manager;
};

inline void train(const fs::path& directory, std::int64_t steps, const Options& options) {
  ToyTrainer trainer(directory, options);
  trainer.resume();
  trainer.train_to(steps);
  trainer.manager.close();
}

// Also checks that the weights are that step's.
inline std::int64_t resumed_step(const fs::path& directory) {
  ToyTrainer trainer(directory);
  trainer.resume();
  CHECK(trainer.is_intact());
  return trainer.at.step;
}
