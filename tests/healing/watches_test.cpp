#include "supervise/stall_watch.hpp"
#include "supervise/stop_watch.hpp"
#include "support/toy_trainer.hpp"

namespace {

// Looks once a second, and returns when a watch with a timeout of 10 s first sees a hang, or 0.
int second_of_stall(const std::function<std::vector<Heartbeat>(int)>& ranks, const Activity& activity = {}) {
  StallWatch watch(10, 0);
  for (int second = 1; second < 1000; ++second) {
    if (watch.observe(second, ranks(second), [&] { return activity; })) return second;
  }
  return 0;
}

int second_of_kill(const std::function<std::optional<Heartbeat>(int)>& leader,
                   const Activity& activity = {}) {
  StopWatch watch(0, 10, 60);
  for (int second = 1; second < 1000; ++second) {
    if (watch.allows_kill(second, leader(second), activity)) return second;
  }
  return 0;
}

}  // namespace

TEST_CASE("steps, saves and a start-up that get further are no hang") {
  CHECK(second_of_stall(
            [](int now) { return std::vector{Heartbeat{.step = now / 9, .has_stepped = true}}; }) == 0);
  CHECK(second_of_stall([](int now) {
          return std::vector{Heartbeat{.has_stepped = true, .is_busy = true},
                             Heartbeat{.rank = 1, .has_stepped = true, .is_busy = true, .work = now / 9}};
        }) == 0);
  const auto nobody = [](int) { return std::vector<Heartbeat>(); };
  CHECK(second_of_stall(nobody, {.read_bytes = 1e6}) == 0);
  CHECK(second_of_stall(nobody, {.cores = 1, .page_faults = 1000}) == 0);
}

TEST_CASE("a trainer that only beats, spins or sleeps has hung") {
  const auto beating = [](int now) {
    return std::vector{Heartbeat{.beat = now, .step = 7, .has_stepped = true}};
  };
  CHECK(second_of_stall(beating) == 14);
  CHECK(second_of_stall(beating, {.cores = 1, .read_bytes = 1e6}) == 14);
  const auto nobody = [](int) { return std::vector<Heartbeat>(); };
  CHECK(second_of_stall(nobody) == 13);
  CHECK(second_of_stall(nobody, {.cores = 1}) == 103);
}

TEST_CASE("the time for which the whole job was suspended is no hang") {
  StallWatch watch(10, 0);
  for (const double now : {1, 2, 3600, 3601})
    CHECK_FALSE(watch.observe(now, {{.step = 7, .has_stepped = true}}, [] { return Activity{}; }));
}

TEST_CASE("a hang is told by rank and step") {
  StallWatch watch(10, 0);
  std::vector<Heartbeat> ranks;
  for (int now = 1; now <= 14; ++now) {
    ranks = {{.token = "a", .rank = 0, .beat = now, .step = 41, .has_stepped = true},
             {.token = "b", .rank = 1, .beat = now, .step = 40, .has_stepped = true},
             {.token = "c", .rank = 2, .beat = now, .step = 41, .has_stepped = true},
             {.token = "frozen", .rank = 3, .beat = 1, .step = 30, .has_stepped = true, .is_busy = true}};
    watch.observe(now, ranks, [] { return Activity{}; });
  }
  CHECK(watch.describe(ranks) ==
        "rank 3 stopped answering at or after step 30, rank 1 stopped after step 40, ranks 0 and 2 stopped "
        "after step 41");
}

TEST_CASE("a trainer that was told to stop is killed unless a save gets further") {
  CHECK(second_of_kill([](int) { return Heartbeat{}; }) == 10);
  CHECK(second_of_kill([](int) { return Heartbeat{.is_busy = true}; }) == 60);
  CHECK(second_of_kill([](int now) { return Heartbeat{.is_busy = true, .work = now / 50}; }) == 0);
  CHECK(second_of_kill([](int) { return std::nullopt; }, {.written_bytes = 1e6}) == 0);
  // It saves at each step, and never stops.
  CHECK(second_of_kill([](int now) { return Heartbeat{.work = now, .saves = now}; }) == 10);
}
