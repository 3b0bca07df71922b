#include "events/history.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <limits>

#include "events/event.hpp"

namespace ckpt::internal {
namespace {

void add_point(std::vector<Point>& points, std::int64_t step, const Json& event, const char* field) {
  if (const auto value = number_in(event, field)) points.push_back({step, *value});
}

}  // namespace

// Finds the attempt and the step of the checkpoint that `event` names. If its "saved" event has been thinned
// out, the checkpoint is attributed to the last attempt that started before its step.
std::optional<History::Place> History::place_of(const Json& event) const {
  const auto step = step_in(event);
  if (!step) return std::nullopt;
  if (const auto saver = savers_.find(text_in(event, "id")); saver != savers_.end())
    return Place{saver->second, *step};
  for (std::size_t attempt = attempts_.size(); attempt-- > 0;) {
    if (attempts_[attempt].from_step < *step) return Place{attempt, *step};
  }
  return std::nullopt;
}

void History::add_readings(const Json& event, std::int64_t step) {
  Attempt& attempt = attempts_.back();
  add_point(attempt.memory["RAM"], step, event, "memory_used");
  if (!event.contains("gpus")) return;
  for (const Json& gpu : event["gpus"]) {
    const std::string name = fmt::format("GPU {}", number_in(gpu, "index").value_or(0));
    add_point(attempt.memory[name], step, gpu, "memory_used");
    add_point(attempt.temperature[name], step, gpu, "temperature");
  }
}

void History::add_one(const Json& event) {
  const std::string name = text_in(event, "event");
  const auto step = step_in(event);
  if (name == "started" || name == "resumed" ||
      (attempts_.empty() && (name == "step" || name == "readings"))) {
    const bool resumes = name == "resumed";
    parents_.push_back(resumes ? place_of(event) : std::nullopt);
    attempts_.push_back({resumes ? step.value_or(0) : 0});
  }
  if (attempts_.empty()) return;
  Attempt& attempt = attempts_.back();
  attempt.run_seconds = number_in(event, "run_seconds").value_or(attempt.run_seconds);
  attempt.saving_seconds = number_in(event, "saving_seconds").value_or(attempt.saving_seconds);
  if (name == "started" || name == "resumed" || name == "saved" || name == "step") rolled_back_to_.reset();
  if (name == "rolled back" || name == "rollback undone") rolled_back_to_ = place_of(event);
  if (name == "saved") savers_[text_in(event, "id")] = attempts_.size() - 1;
  if (name == "readings" && step) add_readings(event, *step);
  if (name != "step" || !step) return;
  add_point(attempt.loss, *step, event, "loss");
  add_point(attempt.step_seconds, *step, event, "step_seconds");
  if (!event.contains("metrics") || !event["metrics"].is_object()) return;
  for (const auto& [metric, value] : event["metrics"].items())
    add_point(attempt.metrics[metric], *step, event["metrics"], metric.c_str());
}

void History::add(const std::vector<Json>& events) {
  for (const Json& event : events) add_one(event);
  if (attempts_.empty()) return;
  for (Attempt& attempt : attempts_) attempt.live_until = -1;
  std::optional<Place> place =
      rolled_back_to_.value_or(Place{attempts_.size() - 1, std::numeric_limits<std::int64_t>::max()});
  for (; place; place = parents_[place->attempt]) attempts_[place->attempt].live_until = place->step;
}

std::vector<Point> History::live_loss() const {
  std::vector<Point> points;
  for (const Attempt& attempt : attempts_)
    std::ranges::copy_if(attempt.loss, std::back_inserter(points),
                         [&](const Point& it) { return it.step <= attempt.live_until; });
  return points;
}

}  // namespace ckpt::internal
