#include "health/windows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <tuple>
#include <utility>

namespace ckpt::internal {
namespace {

constexpr std::int64_t steps_before = 10;
constexpr std::int64_t steps_after = 20;

double ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

// Estimates the place in the data after any step, from the positions that are known.
class Route {
 public:
  explicit Route(std::vector<Progress> known) : known_(std::move(known)) {
    std::ranges::sort(known_, {},
                      [](const Progress& it) { return std::pair(it.step, place_of(it).batch()); });
  }

  DataPlace place_after(std::int64_t step) const {
    const auto next = std::ranges::lower_bound(known_, step, {}, &Progress::step);
    if (next != known_.end() && next->step == step) return place_of(*next);
    const Progress before = next == known_.begin() ? Progress{} : *std::prev(next);
    const double pace = batches_per_step(step);
    const std::int64_t batches = std::llround(pace * static_cast<double>(step - before.step));
    DataPlace place{before.epoch, before.batch_index + batches};
    const bool stays_in_epoch = next != known_.end() && next->epoch == before.epoch;
    if (const std::int64_t length = stays_in_epoch ? 0 : epoch_length(step, pace); length > 0) {
      // The position after an epoch's last step still belongs to that epoch.
      const std::int64_t epochs = std::max<std::int64_t>(place.batch_index - 1, 0) / length;
      place = {place.epoch + epochs, place.batch_index - epochs * length};
    }
    place.epoch_samples = std::llround(samples_per_batch(step) * static_cast<double>(place.batch_index));
    return place;
  }

 private:
  // Returns the two neighbours nearest to `step` that pass the test. The start of the run is one of them.
  template <typename Test>
  std::optional<std::pair<Progress, Progress>> nearest(std::int64_t step, Test test) const {
    std::optional<std::pair<Progress, Progress>> best;
    const auto distance = [&](const Progress& first, const Progress& second) {
      return std::max({first.step - step, step - second.step, std::int64_t{0}});
    };
    Progress first;
    for (const Progress& second : known_) {
      const bool is_nearer = !best || distance(first, second) < distance(best->first, best->second);
      if (first.step < second.step && is_nearer && test(first, second)) best = {first, second};
      first = second;
    }
    return best;
  }

  static bool are_in_one_epoch(const Progress& first, const Progress& second) {
    return first.epoch == second.epoch && first.batch_index < second.batch_index;
  }

  double batches_per_step(std::int64_t step) const {
    const auto pair = nearest(step, are_in_one_epoch);
    if (!pair) return 1;
    return ratio(pair->second.batch_index - pair->first.batch_index, pair->second.step - pair->first.step);
  }

  double samples_per_batch(std::int64_t step) const {
    const auto pair = nearest(step, [](const Progress&, const Progress& it) { return it.batch_index > 0; });
    return pair ? std::ceil(ratio(pair->second.epoch_samples, pair->second.batch_index)) : 0;
  }

  // Returns 0 if no epoch is known to have ended.
  std::int64_t epoch_length(std::int64_t step, double pace) const {
    const auto pair = nearest(
        step, [](const Progress& first, const Progress& second) { return first.epoch < second.epoch; });
    if (!pair) return 0;
    const auto& [first, second] = *pair;
    const std::int64_t batches = std::llround(pace * static_cast<double>(second.step - first.step));
    return std::llround(ratio(batches + first.batch_index - second.batch_index, second.epoch - first.epoch));
  }

  std::vector<Progress> known_;
};

// Returns the number of samples in each of the window's batches, or 0 if they differ or are not counted. With
// such a number, the window keeps its place when the batch size or the number of ranks changes.
std::int64_t even_batch_samples(const Window& window) {
  const DataPlace& known = window.to.batch_index > 0 ? window.to : window.from;
  const std::int64_t size = known.epoch_samples / std::max<std::int64_t>(known.batch_index, 1);
  const auto fits = [&](const DataPlace& it) {
    return it.epoch_samples % size == 0 && it.epoch_samples / size == it.batch_index;
  };
  return size > 0 && fits(window.from) && fits(window.to) ? size : 0;
}

bool counts_by_samples(const Progress& at, const Window& window) {
  return even_batch_samples(window) > 0 && (at.epoch_samples > 0 || at.batch_index == 0);
}

}  // namespace

WindowSteps plan_window(std::int64_t first_raised, std::int64_t seen, const Windows& windows) {
  WindowSteps plan{std::max<std::int64_t>(first_raised - steps_before - 1, 0), first_raised + steps_after};
  const std::int64_t own_reach = std::max(plan.last, seen);
  const auto tried = std::find_if(windows.rbegin(), windows.rend(), [&](const Window& it) {
    return first_raised <= it.reach && it.step < own_reach;
  });
  if (tried != windows.rend()) {
    // The window grows backward by a third of its length, just as a third of a first window lies before the
    // spike.
    plan.after = std::clamp<std::int64_t>(tried->step - tried->steps / 3, 0, plan.after);
    plan.last = std::max({plan.last, plan.after + tried->steps, tried->step + 1});
    plan.tries = tried->tries + 1;
  }
  plan.steps = plan.last - plan.after;
  for (const Window& it : windows) plan.steps += plan.after <= it.step && it.step <= plan.last ? it.steps : 0;
  plan.reach = std::max(seen, plan.after + plan.steps);
  return plan;
}

Window locate_window(const WindowSteps& plan, std::vector<Progress> known, const Windows& windows) {
  const std::int64_t world_size = known.empty() ? 1 : std::ranges::max(known, {}, &Progress::step).world_size;
  for (const Window& it : windows) {
    if (it.step <= plan.last)
      known.insert(known.end(), {position_at(it.step, it.from), position_at(it.step, it.to)});
  }
  const Route route(std::move(known));
  Window window{route.place_after(plan.after),
                route.place_after(plan.last),
                plan.after,
                plan.steps,
                plan.reach,
                plan.tries,
                world_size};
  // The window must not be empty even if the loop counts no batches, because skipping it reseeds the
  // generators.
  if (window.to.batch() <= window.from.batch())
    window.to = {window.from.epoch, window.from.batch_index + 1, window.from.epoch_samples};
  return window;
}

Window starting_at(Window window, const Progress& start) {
  if (start.step <= window.step || place_of(start).batch() >= window.to.batch()) return window;
  window.steps = std::max<std::int64_t>(window.steps - (start.step - window.step), 1);
  window.step = start.step;
  window.from = place_of(start);
  return window;
}

Windows with_window(Windows windows, Window added) {
  std::int64_t new_steps = added.steps;
  std::erase_if(windows, [&](const Window& it) {
    if (it.to.batch() < added.from.batch() || added.to.batch() < it.from.batch()) return false;
    if (it.from.batch() < added.from.batch()) std::tie(added.from, added.step) = std::tie(it.from, it.step);
    if (added.to.batch() < it.to.batch()) added.to = it.to;
    added.steps = std::max(added.steps, it.steps);
    added.tries = std::max(added.tries, it.tries);
    new_steps -= it.steps;
    return true;
  });
  const auto later =
      std::ranges::find_if(windows, [&](const Window& it) { return added.to.batch() < it.from.batch(); });
  // The run now gets to the later windows in fewer steps.
  for (auto it = later; it != windows.end(); ++it) {
    const std::int64_t sooner = std::clamp<std::int64_t>(new_steps, 0, std::min(it->step, it->reach));
    it->step -= sooner;
    it->reach -= sooner;
  }
  windows.insert(later, added);
  return windows;
}

bool is_inside(const Progress& at, const Window& window) {
  const auto key = [by_samples = counts_by_samples(at, window)](const DataPlace& it) {
    return std::pair(it.epoch, by_samples ? it.epoch_samples : it.batch_index);
  };
  return key(window.from) <= key(place_of(at)) && key(place_of(at)) < key(window.to);
}

Progress past_window(Progress at, const Window& window, std::int64_t batch_samples) {
  DataPlace end = window.to;
  if (counts_by_samples(at, window)) {
    if (batch_samples <= 0) {
      const double scale = ratio(at.world_size, window.world_size);
      batch_samples = std::llround(std::max(scale * static_cast<double>(even_batch_samples(window)), 1.0));
    }
    const DataPlace start = at.epoch == end.epoch ? place_of(at) : DataPlace{};
    const std::int64_t batches =
        (end.epoch_samples - start.epoch_samples + batch_samples - 1) / batch_samples;
    end = {end.epoch, start.batch_index + batches, start.epoch_samples + batches * batch_samples};
  }
  at.epoch = end.epoch;
  at.batch_index = end.batch_index;
  at.epoch_samples = end.epoch_samples;
  return at;
}

std::string describe_data(const Window& window) {
  const DataPlace &from = window.from, &to = window.to;
  if (from.epoch == to.epoch)
    return fmt::format("batches {} to {} of epoch {}", from.batch_index, to.batch_index - 1, from.epoch);
  const std::string last = to.batch_index == 0
                               ? fmt::format("the end of epoch {}", to.epoch - 1)
                               : fmt::format("batch {} of epoch {}", to.batch_index - 1, to.epoch);
  return fmt::format("batch {} of epoch {} to {}", from.batch_index, from.epoch, last);
}

}  // namespace ckpt::internal
