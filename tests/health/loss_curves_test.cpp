#include "health/loss_curves.hpp"

#include "store/spikes.hpp"
#include "support/toy_trainer.hpp"

namespace {

// A run as the spike rule and `--before-spike` see it. It has a checkpoint every 100 steps.
struct ScoredRun {
  void take(double loss) {
    const auto news = rule.observe(++step, loss);
    if (!news) return;
    add_spike(spikes, {.spike = news->spike});
    ++(news->kind == SpikeNews::Kind::diverged ? divergences : warnings);
  }

  bool has_diverged() const { return divergences > 0 && spike_to_rewind(spikes)->spike.has_diverged; }
  std::int64_t checkpoint_before_spike() const {
    return spikes.empty() ? -1 : last_step_before(spike_to_rewind(spikes)->spike) / 100 * 100;
  }

  SpikeRule rule;
  std::vector<SpikeRecord> spikes;
  std::int64_t step = 0;
  int warnings = 0;
  int divergences = 0;
};

struct CurveScore {
  int called_diverged = 0;
  int missed = 0;
  int wrong_checkpoint = 0;
  int warnings = 0;
  std::int64_t steps = 0;

  void judge(const ScoredRun& run, std::int64_t first_raised) {
    missed += run.has_diverged() ? 0 : 1;
    wrong_checkpoint += run.checkpoint_before_spike() == (first_raised - 2) / 100 * 100 ? 0 : 1;
  }
};

void score_divergences(CurveScore& score, const ScoredRun& before, const loss_curves::Curve& curve,
                       double broken, unsigned seed) {
  for (const loss_curves::Divergence divergence : loss_curves::divergences) {
    ScoredRun run = before;
    loss_curves::Noise noise(seed);
    for (int age = 0; age < 300; ++age)
      run.take(divergence(age, curve.at(static_cast<std::size_t>(run.step)), broken, noise));
    score.judge(run, before.step + 1);
  }
}

CurveScore score_of(const loss_curves::Kind& kind) {
  CurveScore score;
  for (unsigned seed = 0; seed < 50; ++seed) {
    const loss_curves::Curve curve = kind.healthy(seed);
    // Each seed diverges in another interval between checkpoints, 10 to 59 steps into it.
    const std::int64_t intervals = std::ssize(curve) / 100 - 8;
    std::int64_t interval = 5 + seed * 37 % intervals;
    // Stages begin at multiples of 500, and a divergence right after a rise is rightly counted from the rise.
    if (interval % 5 == 0 && intervals > 5) ++interval;
    const std::int64_t start = 100 * interval + 10 + seed;
    ScoredRun run;
    for (const double loss : curve) {
      if (run.step + 1 == start) score_divergences(score, run, curve, kind.broken, seed);
      run.take(loss);
    }
    score.called_diverged += run.divergences;
    score.warnings += run.warnings;
    score.steps += run.step;
    if (!kind.really_diverged) continue;
    run = {};
    for (const double loss : kind.really_diverged(seed)) run.take(loss);
    score.judge(run, loss_curves::first_really_raised);
  }
  return score;
}

}  // namespace

// Run it with --success to see the table that docs/watching.md sums up.
TEST_CASE("on every kind of loss curve, each divergence is found and no healthy run is called diverged",
          "[slow][exhaustive]") {
  for (const loss_curves::Kind& kind : loss_curves::kinds()) {
    const CurveScore score = score_of(kind);
    const double warnings = 10'000.0 * score.warnings / static_cast<double>(score.steps);
    INFO(kind.name << ": " << warnings << " warnings in 10,000 healthy steps");
    CHECK(std::array{score.called_diverged, score.missed, score.wrong_checkpoint} == std::array{0, 0, 0});
    // The kinds named "with" may have odd batches or sudden rises, and each of those deserves its warning.
    CHECK(warnings <= (kind.name.starts_with("with") ? 11 : 1));
  }
}
