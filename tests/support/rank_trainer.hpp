#pragma once

#include <source_location>

#include "support/memory_ranks.hpp"
#include "support/toy_trainer.hpp"

using RankPtr = std::shared_ptr<MemoryJob::Rank>;
using Errors = std::vector<std::string>;

// Catch2's assertions are for one thread.
inline void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds) throw std::logic_error("line " + std::to_string(where.line()) + " does not hold");
}

inline void run_ranks(MemoryJob& job, int size, const std::function<void(const RankPtr&)>& body) {
  CHECK(job.run(size, body) == Errors(static_cast<std::size_t>(size)));
}

// One rank: the toy's replicated weights, three more replicated tensors, and a buffer and a count of its own.
struct RankTrainer : ToyTrainer {
  RankTrainer(const RankPtr& ranks, Context context, Options options = {})
      : ToyTrainer(std::move(context), with(ranks, std::move(options)), 1000), rank(ranks->rank()) {
    TensorView own = view(buffer);
    own.per_rank = true;
    manager.track("more", state_of(Map{{"a", view(more[0])}, {"b", view(more[1])}, {"buffer", own}}));
    manager.track("count", state_of(count), Scope::per_rank);
  }
  RankTrainer(const RankPtr& ranks, const fs::path& directory, Options options = {})
      : RankTrainer(ranks, Context{directory}, std::move(options)) {}

  static Options with(const RankPtr& ranks, Options options) {
    options.ranks = ranks;
    options.rank_timeout_seconds = std::min(options.rank_timeout_seconds, 60.0);
    options.threads = 1;
    return options;
  }

  Advice step() {
    take_step();
    for (std::vector<float>& it : more) std::ranges::copy(weights, it.begin());
    count = 100LL * rank + at.step;
    std::ranges::fill(buffer, static_cast<float>(count));
    return manager.after_step(at, {.loss = 1.0});
  }

  void step_to(std::int64_t last) {
    while (at.step < last) step();
  }

  bool has_own_state_of(std::int64_t other) const {
    return count == 100 * other + at.step && buffer[0] == static_cast<float>(count);
  }
  bool is_whole() const {
    return is_intact() && more[0] == weights && more[1] == weights && has_own_state_of(rank);
  }

  int rank;
  std::array<std::vector<float>, 2> more{weights, weights};
  std::vector<float> buffer = std::vector<float>(4);
  std::int64_t count = -1;
};

inline void train_ranks(MemoryJob& job, int size, const fs::path& directory, std::int64_t steps,
                        const Options& options) {
  run_ranks(job, size, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, directory, options);
    trainer.resume();
    trainer.step_to(steps);
    trainer.manager.close();
  });
}

inline void check_ranks_resume_at(MemoryJob& job, int size, const fs::path& directory, std::int64_t step) {
  run_ranks(job, size, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, directory);
    expect(trainer.resume() == step);
    expect(trainer.is_whole());
  });
}
