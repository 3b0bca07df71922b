#include <random>

#include "health/batch_rules.hpp"
#include "health/gpu_rules.hpp"
#include "health/memory_rule.hpp"
#include "support/toy_trainer.hpp"

namespace {

constexpr double capacity = 1e10;

// Feeds a rule one reading per step and second, as shares of the capacity.
struct Watched {
  Alarm step(double level, double working = 0, std::uint64_t retries = 0) {
    ++now;
    const auto bytes = [](double share) { return static_cast<std::uint64_t>(share * capacity); };
    const Alarm alarm = rule.observe({now, static_cast<double>(now), until_safe},
                                     {bytes(level), bytes(level + working), bytes(1), retries});
    if (alarm != Alarm::none) snapshots.push_back(now);
    return alarm;
  }

  HealthOptions options;
  MemoryRule rule{options, [](double bytes) { return 0.01 * bytes; }};
  double until_safe = 1e9;
  std::int64_t now = 0;
  Steps snapshots;
};

}  // namespace

TEST_CASE("a run that sits at 92% gets one snapshot") {
  Watched run;
  std::mt19937 random(1);
  for (int step = 0; step < 10'000; ++step)
    run.step(0.62 + std::uniform_real_distribution(-0.01, 0.01)(random), 0.30);
  CHECK(run.snapshots == Steps{1});
}

TEST_CASE("warming up, a jump and noise raise no alarm") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Watched run;
    std::mt19937 random(seed);
    for (const double level : {0.10, 0.30, 0.36, 0.39, 0.40}) run.step(level, 0.15);
    for (int step = 0; step < 2000; ++step)
      run.step((step < 500 ? 0.42 : 0.68) + std::uniform_real_distribution(-0.03, 0.03)(random), 0.15);
    CHECK(run.snapshots.empty());
  }
}

TEST_CASE("at any rate of leaking, the last snapshot is late and there are few") {
  for (const double rate : {0.15, 0.07, 0.02, 0.005, 0.001, 0.0001, 0.00002}) {
    CAPTURE(rate);
    Watched run;
    for (int step = 0; 0.2 + step * rate + 0.1 <= 1; ++step) run.step(0.2 + step * rate, 0.1);
    REQUIRE_FALSE(run.snapshots.empty());
    CHECK(run.now - run.snapshots.back() <= (rate >= 0.001 ? 1 : 8));
    CHECK(run.snapshots.size() <= (rate >= 0.001 ? 12 : 80));
  }
}

TEST_CASE("a trend raises an alarm only if the next checkpoint would come too late") {
  Watched run;
  run.until_safe = GENERATE(2.0, 1000.0);
  for (int step = 0; step < 30; ++step) run.step(0.2 + 0.02 * step);
  CHECK(run.snapshots.empty() == (run.until_safe == 2));
}

TEST_CASE("an alarm ends only after the cooldown, well under the threshold") {
  Watched run;
  CHECK(run.step(0.5, 0.41) == Alarm::threshold);
  for (int step = 0; step < 1000; ++step) run.step(0.5, step % 2 ? 0.41 : 0.37);
  for (int step = 0; step < 299; ++step) run.step(0.5, 0.3);
  CHECK(run.rule.is_raised());
  run.step(0.5, 0.3);
  CHECK_FALSE(run.rule.is_raised());
  CHECK(run.step(0.5, 0.41) == Alarm::none);  // The run has survived this height.
  CHECK(run.step(0.5, 0.44) == Alarm::threshold);
  CHECK(run.snapshots.size() == 2);
}

TEST_CASE("a leak that is about to split the last block for activations is snapshotted, at only 80%") {
  // The leak fills one old block after another, and the fifth block does not fit.
  constexpr std::uint64_t block = 2'000'000'000;
  const std::uint64_t rate = GENERATE(512, 5'000'000, 40'000'000);
  FragmentationRule rule({});
  Steps snapshots;
  std::int64_t step = 0;
  for (std::uint64_t level = 2 * block + 1; level <= 3 * block && step < 5000; level += rate) {
    const std::uint64_t fragments = rate == 512 ? (3 * block - level) % (2 << 20) : 3 * block - level;
    const MemoryReading reading{level, level + block, 5 * block - 1, 0, fragments};
    ++step;
    if (rule.observe({step, 0, 1e9}, reading) != Alarm::none) snapshots.push_back(step);
  }
  CHECK(snapshots.size() <= (rate == 512 ? 0 : 8));
  if (rate > 512) CHECK((!snapshots.empty() && step - snapshots.back() <= 2));
}

TEST_CASE("allocator retries count when they repeat") {
  Watched run;
  for (const std::uint64_t retries : {5, 6, 6, 9, 9, 10}) CHECK(run.step(0.5, 0.1, retries) == Alarm::none);
  CHECK(run.step(0.5, 0.1, 11) == Alarm::retries);
  CHECK(run.step(0.5, 0.1, 12) == Alarm::none);
}

TEST_CASE("the batch is halved again only while that frees memory") {
  ShrinkRule rule(0.9);
  CHECK(rule.observe({720, 1000, 1000}, Alarm::threshold));
  CHECK(rule.observe({720, 910, 1000}, Alarm::threshold));
  CHECK_FALSE(rule.observe({720, 910, 1000}, Alarm::threshold));
  CHECK_FALSE(ShrinkRule(0.9).observe({915, 920, 1000}, Alarm::threshold));
}

TEST_CASE("the pause grows while a card is hot, has a cap, and shrinks as it cools") {
  const HealthOptions options{.max_pause_seconds = 0.3};
  GpuRules rules(options);
  std::vector<long> tenths;
  for (const double degrees : {85, 86, 90, 90, 90, 90, 84, 80, 70, 70}) {
    rules.observe({{.index = 0, .temperature = 40}, {.index = 1, .temperature = degrees}});
    tenths.push_back(std::lround(10 * rules.pause_seconds()));
  }
  CHECK(tenths == std::vector<long>{0, 1, 2, 3, 3, 3, 2, 1, 0, 0});
  CHECK_FALSE(rules.is_near_limit());
  rules.observe({{.temperature = 82}});
  CHECK(rules.is_near_limit());
}

TEST_CASE("only new ECC errors make checkpoints suspect") {
  const HealthOptions options;
  GpuRules rules(options);
  CHECK(rules.observe_errors({{.ecc_errors = 3}}).empty());
  CHECK(rules.observe_errors({{}}).empty());
  CHECK(rules.suspect().empty());
  CHECK(rules.observe_errors({{.ecc_errors = 4}}).size() == 1);
  CHECK(rules.observe_errors({{.ecc_errors = 4}}).empty());
  CHECK_THAT(rules.suspect(), ContainsSubstring("GPU 0"));
}

TEST_CASE("a leak that emptying the cache keeps out of a step's blocks is not snapshotted at every step") {
  FragmentationRule rule({});
  Steps snapshots;
  std::int64_t emptied = 0;
  for (std::int64_t step = 1; step <= 100; ++step) {
    const auto level = static_cast<std::uint64_t>(step) * 4000;
    const MemoryReading reading{level, level + 200'000, 1'000'000, 0, 0};
    if (rule.observe({step, 0, 1e9}, reading) != Alarm::none) snapshots.push_back(step);
    emptied += rule.wants_empty_cache() ? 1 : 0;
  }
  CHECK(snapshots == Steps{3, 6, 18, 66});
  CHECK(emptied == 98);
}
