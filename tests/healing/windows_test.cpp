#include "health/windows.hpp"

#include <random>

#include "support/toy_trainer.hpp"

namespace {

// Returns the positions after the steps 1 to `last`, with 8 samples in a batch.
std::vector<Progress> route_of(std::int64_t last, std::int64_t epoch_length, std::int64_t batches_per_step) {
  std::vector<Progress> route;
  for (Progress at; at.step < last; route.push_back(at)) {
    if (at.batch_index >= epoch_length) at.next_epoch();
    at.advance(8 * batches_per_step, batches_per_step);
  }
  return route;
}

}  // namespace

TEST_CASE("a window is found from a few checkpoints as it is from every step") {
  std::mt19937 random(3);
  for (int round = 0; round < 300; ++round) {
    const auto between = [&](std::int64_t low, std::int64_t high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    const std::int64_t pace = between(1, 4), spike = between(100, 300), every = between(1, 7);
    std::vector<Progress> route = route_of(400, pace * between(15, 90), pace);
    const WindowSteps plan = plan_window(spike, spike + between(0, 60), {});
    const Window window = locate_window(plan, route, {});
    CHECK(window.from == place_of(route.at(static_cast<std::size_t>(spike - 12))));
    CHECK(window.to == place_of(route.at(static_cast<std::size_t>(spike + 19))));
    std::erase_if(route, [&](const Progress& it) { return it.step % every != 0; });
    CHECK(locate_window(plan, route, {}) == window);
  }
}

TEST_CASE("a window keeps its samples when the number of ranks changes") {
  const Window window = locate_window(plan_window(50, 50, {}), route_of(100, 1000, 1), {});
  Progress at{.step = 30, .batch_index = 30, .epoch_samples = 304, .world_size = 2};
  CHECK_FALSE(is_inside(at, window));
  at.advance(8);
  REQUIRE(is_inside(at, window));
  const Progress past = past_window(at, window, 0);
  CHECK(past.epoch_samples == window.to.epoch_samples);
  CHECK(past.batch_index == 31 + (560 - 320) / 16);
  CHECK(past.step == at.step);
}

TEST_CASE("windows that touch become one, and adding one again changes nothing") {
  const Window first{{0, 10}, {0, 41}, 10, 31, 41}, touching{{0, 41}, {0, 72}, 10, 62, 72, 2};
  const Window later{{2, 5}, {2, 36}, 174, 31, 205};
  const Windows merged = with_window({first, later}, touching);
  REQUIRE(merged.size() == 2);
  CHECK(describe_data(merged[0]) == "batches 10 to 71 of epoch 0");
  CHECK(merged[0].tries == 2);
  CHECK(merged[1].step == 174 - 31);
  CHECK(with_window(merged, touching) == merged);
}
