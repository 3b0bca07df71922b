#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>

namespace ckpt::internal {

struct Spike {
  std::int64_t step = 0;  // The first step whose loss was raised.
  double loss = 0;        // The loss at which the spike was detected.
  double usual = 0;       // The median loss before the spike, or NaN if too few losses were seen.
  double spread = 0;      // The distance from that median to the 90th percentile.
};

// Returns the last step whose weights predate the spike. A step's loss comes from the weights of the step
// before it, so that step's weights are already bad.
inline std::int64_t last_step_before(const Spike& spike) { return spike.step - 2; }

// Returns whether `loss` is close enough to the loss before the spike to count as recovered.
bool has_recovered(double loss, const Spike& spike);

// Finds spikes in a run's losses by comparing each with quantiles of the recent ones. It does no I/O.
class SpikeRule {
 public:
  static constexpr std::size_t window = 100;  // How many recent losses the quantiles are taken from.

  // Returns a spike once, when it is detected. A spike lasts until the loss has recovered, however the loss
  // rises and falls on the way.
  std::optional<Spike> observe(std::int64_t step, double loss);

  // Tells the rule that the run has restarted in the middle of `spike`.
  void resume_spike(const Spike& spike) { open_ = spike; }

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
