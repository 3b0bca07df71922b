#include <random>

#include "base/scope_exit.hpp"
#include "support/simulated_memory.hpp"
#include "support/simulated_store.hpp"

namespace {

using simulated_memory::Allocator;
using simulated_memory::Load;

struct Profile {
  std::string name;
  std::function<Load(double step)> load_at;
  std::optional<Allocator> allocator{};  // Without one, the training runs on the host.
  bool memory_high = false;
  int ranks = 1;
};

double ramp(double step, double steps) { return std::min(step / steps, 1.0); }

std::vector<Profile> memory_profiles() {
  const auto steady = [](double) { return Load{}; };
  const auto settling = [](double step) { return Load{.level = 0.25 + 0.1 * ramp(step, 300)}; };
  const auto sawtooth = [](double step) { return Load{.level = 0.3 + 0.33 * std::fmod(step, 170) / 170}; };
  const auto neighbour = [](double step) {
    return Load{.others = std::fmod(step + 1700, 2300) > 2200 ? 0.35 : 0};
  };
  const auto reading = [](double step) {
    return Load{.level = 0.15, .working = 0.1, .cache = ramp(step, 400)};
  };
  const Allocator native{.fragments = 0.02}, full{.reserved = 0.97};
  return {
      {"the native allocator", steady, native},
      {"the native allocator with a full cache", settling, Allocator{.fragments = 0.3, .reserved = 0.97}},
      {"expandable segments", settling, full},
      {"cudaMallocAsync", [](double step) { return Load{.level = 0.3 + 0.05 * std::sin(step / 50)}; }, full},
      {"a CUDA graph's pool", [](double) { return Load{.working = 0.01}; }, Allocator{.graph_pool = 0.3}},
      {"a memory fraction", [](double) { return Load{.level = 0.2, .working = 0.2}; },
       Allocator{.fraction = 0.5}},
      {"unified memory and the page cache", reading, Allocator{.is_unified = true}},
      {"a card at 92%", [](double) { return Load{.level = 0.91, .working = 0.01}; }, native},
      {"a sawtooth on a card", sawtooth, native},
      {"a passing neighbour on a card", neighbour, native},
      {"one very long batch", [](double step) { return Load{.working = step == 500 ? 0.63 : 0.3}; }, native},
      {"a long evaluation every 200 steps",
       [](double step) { return Load{.evaluation = std::fmod(step, 200) == 100 ? 0.62 : 0}; }, native},
      {"a sawtooth on the host", sawtooth},
      {"a passing neighbour on the host", neighbour},
      {"passes over a mapped file",
       [](double step) {
         return Load{.cache = step < 50 ? 0.0 : 1, .mapped = std::fmod(step, 1000) == 50 ? 1.0 : 0};
       }},
      {"ZFS's cache", [](double step) { return Load{.working = 0.02, .zfs_cache = ramp(step, 400)}; }},
      {"memory.high and the page cache", reading, std::nullopt, true},
      {"8 ranks on a host", [](double) { return Load{.level = 0.5}; }, std::nullopt, false, 8},
  };
}

struct ProfileScore {
  int snapshots = 0;
  std::int64_t lost_steps = -1;  // It stays negative unless memory runs out.
  std::int64_t micro_batch_size = 0;
};

// Steps take 0.1 s, and their working memory varies by 2%. The leak begins at step 1,000.
ProfileScore score_of(const Profile& profile, double leak) {
  constexpr std::int64_t full_size = 64;
  const TempDir root;
  simulated_memory::Kernel kernel(root.path, profile.memory_high, profile.ranks);
  const auto card =
      profile.allocator ? std::make_shared<simulated_memory::Card>(*profile.allocator) : nullptr;
  setenv("LOCAL_WORLD_SIZE", std::to_string(profile.ranks).c_str(), 1);
  const ScopeExit unset([] { unsetenv("LOCAL_WORLD_SIZE"); });
  std::atomic<double> seconds = 0;
  SimulatedFileSystem disk;
  ToyTrainer trainer(context_on(disk), {.every = 5000, .micro_batch_size = full_size, .log_every = 0}, 100,
                     {.seconds = [&] { return seconds.load(); }, .root = root.path});
  if (card) card->track_in(trainer.manager, card);
  trainer.resume();

  ProfileScore score{.micro_batch_size = full_size};
  std::mt19937 random(1);
  for (std::int64_t saved = 0; trainer.at.step < 10'000;) {
    const auto step = static_cast<double>(trainer.at.step + 1);
    Load load = profile.load_at(step);
    load.level += leak * std::max(step - 1000, 0.0);
    // A neighbour that takes all that is left within one step can't be foreseen, so this one stays away.
    if (load.level + load.working + load.others > 0.96) load.others = 0;
    load.working *= std::uniform_real_distribution(0.98, 1.0)(random) *
                    static_cast<double>(score.micro_batch_size) / full_size;
    if (!(card ? card->run_step(load) : kernel.run_step(load))) {
      score.lost_steps = trainer.at.step - saved;
      break;
    }
    if (card && profile.allocator->is_unified)
      kernel.run_step({.level = card->reserved(), .working = 0, .cache = load.cache});
    seconds = step / 10;
    trainer.at.advance(full_size);
    const Advice advice = trainer.manager.after_step(trainer.at);
    if (advice.saved) saved = trainer.at.step;
    if (advice.saved && saved % 5000 != 0 && advice.micro_batch_size <= score.micro_batch_size)
      ++score.snapshots;
    score.micro_batch_size = advice.micro_batch_size;
  }
  return score;
}

}  // namespace

// Run these two with --success to see the table that docs/health.md sums up.
TEST_CASE("healthy memory profiles keep their micro-batch, and take at most one needless snapshot",
          "[exhaustive]") {
  for (const Profile& profile : memory_profiles()) {
    INFO(profile.name);
    const ProfileScore score = score_of(profile, 0);
    CHECK(score.lost_steps == -1);
    CHECK(score.micro_batch_size == 64);
    CHECK(score.snapshots <= 1);
  }
}

TEST_CASE("the same memory profiles with a leak lose at most 10 steps", "[exhaustive]") {
  for (const Profile& profile : memory_profiles()) {
    for (const double leak : {0.0002, 0.002, 0.02}) {
      const ProfileScore score = score_of(profile, leak);
      INFO(profile.name << ", leaking " << leak << ": " << score.snapshots << " snapshots");
      CHECK(score.lost_steps >= 0);
      CHECK(score.lost_steps <= 10);
    }
  }
}
