#pragma once

#include <cstdint>
#include <deque>
#include <optional>

namespace ckpt::internal {

struct Spike {
  std::int64_t step = 0;  // the first whose loss was high
  double loss = 0;        // the one that gave it away
  double usual = 0;       // the median before it; NaN if too few were seen
  double spread = 0;      // from the median to the 90th percentile
};

// A step's loss comes from the weights of the step before, so those are already bad.
inline std::int64_t last_step_before(const Spike& spike) { return spike.step - 2; }

// Whether the loss is near enough to what it was before the spike for that to count as over.
bool is_back(double loss, const Spike& spike);

// Finds spikes in a run's losses, by quantiles of the recent ones. Pure.
class SpikeRule {
 public:
  static constexpr std::size_t window = 100;  // How many recent losses it goes by.

  // One spike lasts until the loss is back, however it rises and falls on the way.
  std::optional<Spike> observe(std::int64_t step, double loss);

  // For a restart in the middle of one.
  void continue_in(const Spike& spike) { open_ = spike; }

 private:
  void wait_for_recovery(const Spike& spike, std::int64_t step, double loss);
  void remember(double loss);
  Spike baseline() const;

  std::deque<double> recent_;
  std::optional<Spike> open_;
  std::optional<std::int64_t> raised_since_;
  int high_in_a_row_ = 0;
  int recovered_in_a_row_ = 0;
};

}  // namespace ckpt::internal
