#pragma once

#include <cmath>
#include <set>

#include "support/process.hpp"
#include "support/rank_trainer.hpp"

using Batches = std::set<std::int64_t>;

inline Batches batches_from(std::int64_t first, std::int64_t last) {
  Batches batches;
  for (; first <= last; ++first) batches.insert(first);
  return batches;
}

inline Options rewinding(Options options = {.every = 10}) {
  options.rewind = true;
  return options;
}

// A trainer whose state says which batch each step has trained on. Batches are numbered through all epochs.
// Once it has trained on a poisoned one, its loss stays up.
struct PoisonedTrainer : ToyTrainer {
  static constexpr std::int64_t epoch_length = 100;

  PoisonedTrainer(Context context, Options options, Batches bad)
      : ToyTrainer(std::move(context), std::move(options)), poison(std::move(bad)) {
    manager.track("trained", state_of(Map{{"batches", view(trained)}}));
    manager.track("damage", state_of(damage));
  }
  PoisonedTrainer(const fs::path& directory, Options options, Batches bad)
      : PoisonedTrainer(Context{directory}, std::move(options), std::move(bad)) {}

  Advice step() {
    if (at.batch_index >= epoch_length) at.next_epoch();
    const std::int64_t batch = at.epoch * epoch_length + at.batch_index;
    const double loss = damage > 0 ? bad_loss : 2 + 0.01 * std::sin(static_cast<double>(at.step));
    manager.before_update();
    damage += static_cast<std::int64_t>(poison.count(batch));
    trained.at(static_cast<std::size_t>(at.step)) = static_cast<float>(batch);
    take_step();
    const Advice advice = manager.after_step(at, {.loss = loss});
    if (advice.at && follows) at = *advice.at;
    return advice;
  }

  void step_to(std::int64_t last) {
    while (at.step < last) step();
  }

  // Trains the whole run, and returns the batches that it has left out.
  Batches finish(std::int64_t last = 400) {
    resume();
    step_to(last);
    manager.close();
    expect(is_intact());
    return left_out();
  }

  std::int64_t last_batch() const {
    return static_cast<std::int64_t>(trained[static_cast<std::size_t>(at.step - 1)]);
  }

  Batches left_out() const {
    Batches rest = batches_from(0, last_batch());
    for (std::int64_t step = 0; step < at.step; ++step)
      rest.erase(static_cast<std::int64_t>(trained[static_cast<std::size_t>(step)]));
    return rest;
  }

  Batches poison;
  std::vector<float> trained = std::vector<float>(1000);
  std::int64_t damage = 0;
  double bad_loss = 50;
  bool follows = true;
};

// The batch 144 is trained by step 145, so step 146 has the first raised loss.
inline Batches usual_poison() { return {144}; }
inline Batches usual_window() { return batches_from(135, 165); }

inline std::size_t count_events(const fs::path& directory, const std::string& name) {
  std::istringstream lines(read_text(directory / "events.jsonl"));
  std::size_t count = 0;
  for (std::string line; std::getline(lines, line);)
    count += static_cast<std::size_t>(nlohmann::json::parse(line).at("event") == name);
  return count;
}
