#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <functional>
#include <random>
#include <string>
#include <vector>

// Kinds of healthy loss curves, and ways in which they diverge. A curve's first loss is that of step 1.
namespace loss_curves {

using Curve = std::vector<double>;

class Noise {
 public:
  explicit Noise(unsigned seed) : random_(seed) {}

  double normal() { return normal_(random_); }
  bool chance(double share) { return std::bernoulli_distribution(share)(random_); }

  // A standard normal value that takes about `steps` calls to change.
  double slow(double steps) { return slow_ = (1 - 1 / steps) * slow_ + std::sqrt(2 / steps) * normal(); }

 private:
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
  double slow_ = 0;
};

struct Kind {
  std::string name;
  double broken;  // A loss that a run of this kind has only once it has diverged.
  std::function<Curve(unsigned seed)> healthy;
  std::function<Curve(unsigned seed)> really_diverged{};  // Only a recorded kind has one.
};

inline Kind made(std::string name, double broken, const std::function<double(double, Noise&)>& loss_at) {
  return {std::move(name), broken, [loss_at](unsigned seed) {
            Noise noise(seed);
            Curve curve(10'000);
            for (std::size_t at = 0; at < curve.size(); ++at)
              curve[at] = loss_at(static_cast<double>(at + 1), noise);
            return curve;
          }};
}

// fixtures/loss_curves/record.py describes these files. Step 951 is the first to update with too large a
// rate.
inline constexpr std::int64_t first_really_raised = 952;

inline Kind recorded(std::string name, double broken, const std::string& file) {
  constexpr std::ptrdiff_t healthy = 1200, shared = 950, row = 1450;
  const auto row_of = [file](unsigned seed) {
    std::vector<std::uint16_t> halves(row);
    std::ifstream(TEST_SOURCE_DIR "/fixtures/loss_curves/" + file + ".bin", std::ios::binary)
        .seekg(2 * row * seed)
        .read(reinterpret_cast<char*>(halves.data()), 2 * row);
    Curve curve;
    for (const std::uint16_t half : halves) curve.push_back(std::bit_cast<float>(std::uint32_t{half} << 16));
    return curve;
  };
  const auto without = [row_of](std::ptrdiff_t first, std::ptrdiff_t end) {
    return [=](unsigned seed) {
      Curve curve = row_of(seed);
      curve.erase(curve.begin() + first, curve.begin() + end);
      return curve;
    };
  };
  return {"recorded: " + std::move(name), broken, without(healthy, row), without(shared, healthy)};
}

inline double language(double step, Noise& noise) {
  return (2.5 + 8.3 / std::sqrt(1 + step / 10)) * std::exp(0.03 * noise.normal());
}

inline std::vector<Kind> kinds() {
  const auto falling = [](double step, double end) { return end + 2.3 * std::exp(-step / 80); };
  return {
      made("a language model", 11, language),
      made("with odd batches", 11,
           [](double step, Noise& it) { return language(step, it) * (it.chance(0.001) ? 4 : 1); }),
      made("with a drop at each epoch", 11,
           [](double step, Noise& it) { return language(step, it) * std::pow(0.8, std::floor(step / 700)); }),
      made("with two stages that each double it", 40,
           [](double step, Noise& it) {
             return language(step, it) * (step < 2000 ? 1 : step < 3000 ? 2 : 4);
           }),
      made("with warm restarts", 11,
           [](double step, Noise& it) {
             return language(step, it) * (1 + 0.6 * std::exp(-std::fmod(step, 1500) / 300));
           }),
      made("a classifier near zero", 2.3,
           [=](double step, Noise& it) {
             return falling(step, 1e-3) * std::exp(std::min(step / 200, 1.5) * it.normal() + it.slow(300));
           }),
      made("batch size 1", 6,
           [=](double step, Noise& it) {
             return it.chance(0.04) ? 4 * std::abs(it.normal())
                                    : falling(step, 1e-4) * std::exp(std::min(step / 200, 2.0) * it.normal());
           }),
      made("a hinge loss that is mostly zero", 3,
           [=](double step, Noise& it) { return std::max(falling(step, -1) + 0.5 * it.normal(), 0.0); }),
      made("a policy loss around zero", 5, [](double, Noise& it) { return 0.1 * it.normal(); }),
      made("a policy loss that wanders", 5,
           [](double, Noise& it) { return 0.05 * it.normal() + 0.1 * it.slow(200); }),
      made("a negative loss that drifts", 1000,
           [](double step, Noise& it) {
             return -5 - std::sqrt(step) * (1 + 0.05 * it.normal() + 0.05 * it.slow(300));
           }),
      made("a policy loss that grows from zero", 5,
           [](double step, Noise& it) {
             return step < 30 ? 0 : 1e-3 * std::min(step - 30, 500.0) * std::exp(0.3 * it.normal()) / 50;
           }),
      made("a generator that swings", 50,
           [](double step, Noise& it) {
             return (0.7 + 2 * (1 - std::exp(-step / 1000))) *
                    std::exp(0.25 * it.normal() + 0.2 * it.slow(40));
           }),
      recorded("a character model", 4, "LanguageModel"),
      recorded("a classifier", 2.3, "Classifier"),
      recorded("batch size 1", 6, "BatchOfOne"),
      recorded("a GAN's generator", 10, "Gan"),
      recorded("an actor and its critic", 5, "ActorCritic"),
  };
}

// Returns the loss `age` steps into a divergence, given what it would have been.
using Divergence = double (*)(double age, double healthy, double broken, Noise& noise);

inline const std::vector<Divergence> divergences{
    [](double, double, double broken, Noise& it) { return broken * std::exp(0.05 * it.normal()); },
    [](double, double, double, Noise&) { return std::nan(""); },
    [](double age, double healthy, double broken, Noise&) {
      return healthy + broken * std::expm1(std::min(age + 1, 200.0) / 20);
    },
    [](double age, double healthy, double broken, Noise& it) {
      return age > 0 && it.chance(0.25) ? healthy : 3 * broken * std::exp(0.3 * it.normal());
    },
    [](double age, double, double broken, Noise& it) {
      return broken * (1 + 20 * std::exp(-age / 30)) * std::exp(0.05 * it.normal());
    },
};

}  // namespace loss_curves
