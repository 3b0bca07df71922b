#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "health/loss_history.hpp"

namespace ckpt::internal {

struct Spike {
  std::int64_t step = 0;  // The first step whose loss was raised.
  double loss = 0;        // The loss at which the spike was detected.
  // These four are those of the Baseline before the spike.
  double usual = 0;
  double spread = 0;
  double high = 0;
  double limit = 0;
  bool has_diverged = false;  // The loss has stayed far up, and has not come back since.
};

// Returns the last step whose weights predate the spike. A step's loss comes from the weights of the step
// before it, so that step's weights are already bad.
inline std::int64_t last_step_before(const Spike& spike) { return spike.step - 2; }

// Returns whether `loss` is close enough to the loss before the spike to count as recovered.
bool has_recovered(double loss, const Spike& spike);

struct SpikeNews {
  enum class Kind : std::uint8_t { begun, diverged, recovered_from_divergence };
  Kind kind;
  Spike spike;
  bool is_first = false;  // A slow rise is first seen when it has already diverged.
};

// Finds spikes in a run's losses, and then tells what each was: something that has passed, a new level, or a
// divergence. It does no I/O.
//
// Invariant: each finite loss is in the history, or among the suspects, or came during a spike.
class SpikeRule {
 public:
  // A spike lasts until the loss has recovered or settled, however it rises and falls on the way.
  std::optional<SpikeNews> observe(std::int64_t step, double loss);

  // After a restart, these tell the rule the run's first losses, and that it is in the middle of `spike`.
  void set_first_losses(std::vector<double> losses) { history_.set_first(std::move(losses)); }
  void resume_spike(const Spike& spike);

  // The run leaves out data after each of these steps, because it diverged there. If the loss is far up
  // again right after one, the bad data goes on, and the verdict does not wait to see whether it comes back.
  void set_window_steps(std::set<std::int64_t> steps) { window_steps_ = std::move(steps); }

  // The spike that the latest loss belongs to, if any.
  std::optional<Spike> open_spike() const { return open_ ? std::optional(open_->spike) : std::nullopt; }

 private:
  // Losses that may be the start of a spike. They are judged by the baseline from before them.
  struct Suspects {
    Baseline baseline;
    std::int64_t since;
    double evidence = 0;
    std::vector<double> losses{};
  };

  struct OpenSpike {
    Spike spike;
    Baseline baseline;
    std::vector<double> losses{};  // The latest ones.
    std::int64_t count = 0;
    bool has_overshot = false;  // Several losses in a row have been above the limit.
  };

  struct Mark {
    std::int64_t step;
    Baseline baseline;
  };

  std::optional<SpikeNews> look_for_spike(std::int64_t step, double loss);
  std::optional<SpikeNews> look_for_slow_rise(std::int64_t step);
  std::optional<SpikeNews> follow(OpenSpike& open, std::int64_t step, double loss);
  std::optional<SpikeNews> judge(OpenSpike& open);
  SpikeNews open(SpikeNews::Kind kind, std::int64_t step, double loss, const Baseline& baseline);
  void accept_new_level(const std::vector<double>& losses);

  LossHistory history_;
  std::set<std::int64_t> window_steps_;
  std::optional<std::int64_t> raised_since_;
  std::optional<Suspects> suspects_;
  std::optional<OpenSpike> open_;
  std::deque<Mark> marks_;  // The baseline at regular steps since the run reached its present level.
};

}  // namespace ckpt::internal
