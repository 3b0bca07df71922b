#pragma once

#include <cstddef>
#include <deque>
#include <limits>
#include <optional>
#include <span>
#include <vector>

namespace ckpt::internal {

inline constexpr double unknown_loss = std::numeric_limits<double>::quiet_NaN();

// What a run's losses have been like, and the levels that follow from that. All levels are NaN while too few
// losses have been seen, so that no finite loss exceeds them.
struct Baseline {
  double usual = unknown_loss;    // The median.
  double spread = 0;              // The distance from the median to the 90th percentile.
  double raised = unknown_loss;   // A loss above this may be the start of a spike.
  double high = unknown_loss;     // Several losses above this are a spike.
  double extreme = unknown_loss;  // One loss above this is a spike.
  double limit = unknown_loss;    // Losses that stay above this are a divergence.
  double share_high = 0;          // How often a healthy loss is above `high`.
  bool is_smooth = true;          // The noise is small beside the loss, as a language model's is.
  bool has_learned = false;       // The loss is clearly below that of the untrained model.
};

// Returns the middle value. One that is not finite counts as the largest.
double median_of(std::span<const double> losses);

// Keeps the losses that count as healthy, and derives the baseline from them. All are finite.
class LossHistory {
 public:
  static constexpr std::size_t window = 100;      // The baseline is taken from this many recent losses.
  static constexpr std::size_t first_losses = 5;  // These tell what the untrained model's loss is.

  void add(double loss);

  // Forgets the recent losses, because the run has reached a new level.
  void start_level();

  // A resumed run tells the history how it began.
  void set_first(std::vector<double> losses);

  Baseline baseline() const;

 private:
  // What all of `losses_` show. A hundred losses say too little about rare batches and slow swings.
  struct LongRun {
    bool has_negative = false;
    bool has_positive = false;
    double deviation = 0;
    std::optional<double> largest{};  // Empty if nearly all losses are the same.
    std::size_t age = 0;              // How many losses have been added since.
  };

  void look_back();

  std::deque<double> losses_;
  std::vector<double> first_;
  double untrained_ = unknown_loss;  // The median of `first_`, which is kept because every step needs it.
  LongRun long_run_;
};

}  // namespace ckpt::internal
