#include "events/history.hpp"

#include <algorithm>
#include <limits>

namespace ckpt::internal {
namespace {

void add_point(std::vector<Point>& points, std::int64_t step, const Json& event, const char* field) {
  if (const auto value = number_in(event, field)) points.push_back({step, *value});
}

}  // namespace

// Where the line that saved it has been thinned out, it is taken to be from the last stint that passed it.
std::optional<History::Place> History::place_of(const Json& event) const {
  const auto step = step_in(event);
  if (!step) return std::nullopt;
  if (const auto saver = savers_.find(text_in(event, "id")); saver != savers_.end())
    return Place{saver->second, *step};
  for (std::size_t stint = stints_.size(); stint-- > 0;) {
    if (stints_[stint].from_step < *step) return Place{stint, *step};
  }
  return std::nullopt;
}

void History::add_readings(const Json& event, std::int64_t step) {
  Stint& stint = stints_.back();
  add_point(stint.memory["RAM"], step, event, "memory_used");
  if (!event.contains("gpus")) return;
  for (const Json& gpu : event["gpus"]) {
    const std::string name = fmt::format("GPU {}", number_in(gpu, "index").value_or(0));
    add_point(stint.memory[name], step, gpu, "memory_used");
    add_point(stint.temperature[name], step, gpu, "temperature");
  }
}

void History::add_one(const Json& event) {
  const std::string name = text_in(event, "event");
  const auto step = step_in(event);
  if (name == "started" || name == "resumed" || (stints_.empty() && (name == "step" || name == "readings"))) {
    const bool resumes = name == "resumed";
    parents_.push_back(resumes ? place_of(event) : std::nullopt);
    stints_.push_back({resumes ? step.value_or(0) : 0});
  }
  if (stints_.empty()) return;
  Stint& stint = stints_.back();
  stint.run_seconds = number_in(event, "run_seconds").value_or(stint.run_seconds);
  stint.saving_seconds = number_in(event, "saving_seconds").value_or(stint.saving_seconds);
  if (name == "started" || name == "resumed" || name == "saved" || name == "step") rolled_back_to_.reset();
  if (name == "rolled back" || name == "rollback undone") rolled_back_to_ = place_of(event);
  if (name == "saved") savers_[text_in(event, "id")] = stints_.size() - 1;
  if (name == "readings" && step) add_readings(event, *step);
  if (name != "step" || !step) return;
  add_point(stint.loss, *step, event, "loss");
  add_point(stint.step_seconds, *step, event, "step_seconds");
  if (!event.contains("metrics") || !event["metrics"].is_object()) return;
  for (const auto& [metric, value] : event["metrics"].items())
    add_point(stint.metrics[metric], *step, event["metrics"], metric.c_str());
}

void History::add(const std::vector<Json>& events) {
  for (const Json& event : events) add_one(event);
  if (stints_.empty()) return;
  for (Stint& stint : stints_) stint.live_until = -1;
  std::optional<Place> place =
      rolled_back_to_.value_or(Place{stints_.size() - 1, std::numeric_limits<std::int64_t>::max()});
  for (; place; place = parents_[place->stint]) stints_[place->stint].live_until = place->step;
}

std::vector<Point> History::live_loss() const {
  std::vector<Point> points;
  for (const Stint& stint : stints_)
    std::ranges::copy_if(stint.loss, std::back_inserter(points),
                         [&](const Point& it) { return it.step <= stint.live_until; });
  return points;
}

}  // namespace ckpt::internal
