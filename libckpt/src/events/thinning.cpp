#include "events/thinning.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include "events/event.hpp"

namespace ckpt::internal {
namespace {

// The thinned log has 16 of these units: 4 for the newest lines, 3 for rare events, and 9 for the frequent
// events in `budgets`.
constexpr std::size_t budget_unit = max_event_bytes / 32;
constexpr std::size_t newest_bytes = 4 * budget_unit;
constexpr std::size_t rare_bytes = 3 * budget_unit;

// How many bytes the older lines of one frequent event may take after thinning.
struct EventBudget {
  std::string_view event;
  std::size_t bytes;
};
constexpr std::array<EventBudget, 5> budgets{{{"step", 5 * budget_unit},
                                              {"readings", budget_unit},
                                              {"saved", 2 * budget_unit},
                                              {"recorded", budget_unit},
                                              {"deleted", 0}}};

struct EventLine {
  std::string_view text;
  std::size_t kind = 0;  // The position in `budgets`, or its size for a rare event.
  std::uint64_t step = 0;
  double loss = 0;
  bool stays = false;
};

EventLine classify(std::string_view text) {
  const Json event = parse_event(text);
  const auto budget = std::ranges::find(budgets, text_in(event, "event"), &EventBudget::event);
  EventLine line{text, static_cast<std::size_t>(budget - budgets.begin()),
                 static_cast<std::uint64_t>(step_in(event).value_or(0))};
  // A loss that is not finite counts as the highest, so that its line is kept.
  const double loss = number_in(event, "loss").value_or(0);
  line.loss = std::isfinite(loss) ? loss : HUGE_VAL;
  return line;
}

// Groups the lines of one kind into buckets of steps, and keeps the line with the highest loss in each, so
// that no spike is lost. The bucket size doubles until the lines fit their budget. Powers of two make the
// buckets line up with those of earlier thinnings.
void downsample(std::vector<EventLine>& lines, std::size_t kind) {
  for (int shift = 0; shift <= 64; ++shift) {
    std::size_t bytes = 0;
    EventLine* last = nullptr;
    for (EventLine& line : lines) {
      if (line.kind != kind) continue;
      const bool is_same_bucket = last && last->step >> shift == line.step >> shift;
      line.stays = shift < 64 && (!is_same_bucket || line.loss > last->loss);
      if (!line.stays) continue;
      if (is_same_bucket) {
        last->stays = false;
        bytes -= last->text.size();
      }
      last = &line;
      bytes += line.text.size();
    }
    if (bytes <= budgets[kind].bytes) return;
  }
}

}  // namespace

std::string thinned(std::string_view events) {
  if (events.size() <= newest_bytes) return std::string(events);
  const std::size_t cut = std::min(events.find('\n', events.size() - newest_bytes), events.size() - 1) + 1;
  std::vector<EventLine> lines;
  for (std::string_view rest = events.substr(0, cut); !rest.empty();
       rest.remove_prefix(lines.back().text.size()))
    lines.push_back(classify(rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1)));
  for (std::size_t kind = 0; kind < budgets.size(); ++kind) downsample(lines, kind);
  std::size_t room = rare_bytes;
  for (std::size_t position = lines.size(); position-- > 0;) {
    EventLine& line = lines[position];
    if (line.kind < budgets.size() || line.text.size() > room) continue;
    line.stays = true;
    room -= line.text.size();
  }
  std::string text;
  for (const EventLine& line : lines) text += line.stays ? line.text : "";
  return text.append(events.substr(cut));
}

}  // namespace ckpt::internal
