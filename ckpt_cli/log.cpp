#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "api/events.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "describe.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

// Each bar shows the highest loss of the steps that it covers, so that no spike is averaged away.
std::string sparkline(const std::vector<internal::Point>& points) {
  constexpr std::array<std::string_view, 8> bars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::size_t most_bars = 60;
  std::vector<double> peaks(std::min(points.size(), most_bars), -HUGE_VAL);
  for (std::size_t next = 0; next < points.size(); ++next) {
    double& peak = peaks[next * peaks.size() / points.size()];
    peak = std::max(peak, std::isfinite(points[next].value) ? points[next].value : HUGE_VAL);
  }
  const bool is_positive = std::ranges::min(peaks) > 0;
  double lowest = HUGE_VAL, highest = -HUGE_VAL;
  for (double& peak : peaks) {
    peak = is_positive ? std::log(peak) : peak / 2;  // Halving keeps the range from overflowing.
    lowest = std::min(lowest, peak);
    if (std::isfinite(peak)) highest = std::max(highest, peak);
  }
  std::string line;
  for (const double peak : peaks) {
    const double fraction = highest > lowest ? (peak - lowest) / (highest - lowest) : 0;
    line += std::isfinite(peak) ? bars.at(static_cast<std::size_t>(std::lround(7 * fraction))) : "×";
  }
  return line;
}

void print_loss(const std::vector<internal::Point>& points) {
  if (points.empty()) return;
  print_line(fmt::format("loss {:.4g} {} {:.4g}  steps {} to {}", points.front().value, sparkline(points),
                         points.back().value, points.front().step, points.back().step));
}

class LogCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.flag("-f,--follow", follow_, "Keep printing new events as they happen, until Ctrl-C");
    arguments.flag("--steps", steps_, "Also show every logged step and memory reading");
    arguments.option("--last", "N", "Show only the newest N events",
                     [this](const std::string& text) { last_ = internal::parse_count(text); });
    arguments.json(json_);
    return {.name = "log",
            .summary = "Show a run's events, such as saves and restarts, and its loss",
            .usage = {"DIR [OPTIONS]"},
            .examples = {"ckpt log runs/gpt", "ckpt log runs/gpt --last 20 --follow",
                         "ckpt log runs/gpt --steps --json"}};
  }

  Exit run() override {
    constexpr std::chrono::milliseconds poll_interval{250};
    const auto next_events = internal::read_events(Store(directory_));
    show(next_events());
    last_.reset();  // --last limits only the events that were already there.
    for (; follow_; std::this_thread::sleep_for(poll_interval)) {
      if (std::vector<Json> events = next_events(); !events.empty()) show(std::move(events));
    }
    return Exit::done;
  }

 private:
  void show(std::vector<Json> events) {
    history_.add(events);
    const bool has_steps = std::ranges::any_of(events, [](const Json& it) { return it.contains("loss"); });
    if (!steps_) std::erase_if(events, is_measurement);
    if (last_ && *last_ < std::ssize(events)) events.erase(events.begin(), events.end() - *last_);
    if (json_ && !follow_) return print_json(events);
    for (const Json& event : events) {
      if (json_) {
        print_json(event, -1);
      } else {
        print_event(event);
      }
    }
    if (!json_ && has_steps) print_loss(history_.live_loss());
    flush_output();
  }

  static void print_event(const Json& event) {
    const auto [time, name, step, detail] = describe_event(event);
    print_line(internal::trim(fmt::format("{}  {:>7}  {:<12}  {}", time, step, name, detail)));
  }

  std::string directory_;
  bool follow_ = false;
  bool steps_ = false;
  bool json_ = false;
  std::optional<std::int64_t> last_;
  internal::History history_;
};

}  // namespace

void add_log(Commands& commands) { commands.push_back(std::make_unique<LogCommand>()); }

}  // namespace ckpt::cli
