#include "run_charts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../describe.hpp"
#include "html.hpp"

namespace ckpt::cli {
namespace {

using internal::Attempt;
using internal::Point;
using NamedPoints = std::map<std::string, std::vector<Point>>;

constexpr std::size_t most_metrics = 24;
constexpr std::size_t colours = 6;

std::string symbol_for(std::string_view kind) {
  return kind == "major" ? "◆" : kind == "emergency" ? "▲" : "●";
}

Chart blank_chart(const RunRecord& run) {
  Chart chart{"", std::numeric_limits<std::int64_t>::max() - 1, 0};
  const auto cover = [&](std::int64_t step) {
    chart.first_step = std::min(chart.first_step, step);
    chart.last_step = std::max(chart.last_step, step);
  };
  for (const CheckpointInfo& info : run.checkpoints) cover(info.step);
  for (const Attempt& attempt : run.history.attempts()) {
    cover(attempt.from_step);
    for (const Point& point : attempt.step_seconds) cover(point.step);
  }
  for (const internal::Json& event : run.events) {
    const std::string name = internal::text_in(event, "event");
    const auto step = internal::step_in(event);
    if (step) cover(*step);
    if (step && name == "spike")
      chart.marks.push_back({*step, "spike", "", internal::text_in(event, "detail")});
    if (step && is_restart(event))
      chart.marks.push_back({*step, "restart", "", "resumed from " + internal::text_in(event, "id")});
  }
  return chart;
}

// Marks each checkpoint on the chart. One that has been pruned is drawn faintly.
void mark_checkpoints(const RunRecord& run, Chart& chart) {
  std::set<std::string> there;
  for (const CheckpointInfo& info : run.checkpoints) there.insert(info.id);
  std::set<std::pair<std::string, int>> taken;
  const auto mark = [&](std::int64_t step, const std::string& kind, const std::string& state,
                        const std::string& id) {
    const double fraction =
        static_cast<double>(step - chart.first_step) /
        static_cast<double>(std::max<std::int64_t>(chart.last_step - chart.first_step, 1));
    if (taken.emplace(kind + state, static_cast<int>(fraction * chart.width / 4)).second)
      chart.marks.push_back(
          {step, kind + " " + state, symbol_for(kind), fmt::format("{}: {}, {}", id, kind, state)});
  };
  for (const internal::Json& event : run.events) {
    const std::string id = internal::text_in(event, "id"), detail = internal::text_in(event, "detail");
    const auto step = internal::step_in(event);
    if (!step || internal::text_in(event, "event") != "saved" || there.contains(id)) continue;
    mark(*step,
         detail.starts_with("major")       ? "major"
         : detail.starts_with("emergency") ? "emergency"
                                           : "minor",
         run.only_in_mirror.contains(id) ? "in the mirror" : "pruned", id);
  }
  for (const CheckpointInfo& info : run.checkpoints) {
    if (info.metadata)
      mark(info.step, std::string(name_of(info.metadata->kind)), info.live ? "kept" : "abandoned", info.id);
  }
}

void add_curves(Chart& chart, const Attempt& attempt, std::vector<Point> points, const std::string& style) {
  const auto off_line =
      std::ranges::find_if(points, [&](const Point& it) { return it.step > attempt.live_until; });
  if (off_line != points.end())
    chart.curves.insert(chart.curves.begin(),
                        {"abandoned", {off_line == points.begin() ? off_line : off_line - 1, points.end()}});
  points.erase(off_line, points.end());
  chart.curves.push_back({style, std::move(points)});
}

std::string figure(const Chart& chart, const std::string& legend = "",
                   std::string_view absence = "Nothing was logged.") {
  return fmt::format("<figure><figcaption><h2>{}</h2>{}</figcaption>{}</figure>\n", html_text(chart.title),
                     legend,
                     chart.is_empty() ? fmt::format(R"(<p class="none">{}</p>)", absence) : chart.svg());
}

std::string readings_figure(const RunRecord& run, Chart chart, NamedPoints Attempt::* readings, double unit) {
  std::map<std::string, std::string> styles;
  std::string legend;
  for (const Attempt& attempt : run.history.attempts()) {
    for (auto [name, points] : attempt.*readings) {
      const auto [style, is_new] = styles.try_emplace(name, fmt::format("c{}", styles.size() % colours));
      if (is_new)
        legend += fmt::format(R"(<span><b class="{}">━</b> {}</span>)", style->second, html_text(name));
      for (Point& point : points) point.value /= unit;
      add_curves(chart, attempt, std::move(points), style->second);
    }
  }
  return figure(chart, legend, "There are no such readings.");
}

std::string loss_figure(const RunRecord& run, Chart chart) {
  chart.title = "Loss";
  chart.height = 250;
  for (const internal::Window& window : run.skipped)
    chart.marks.insert(chart.marks.begin(),
                       {window.step, "skipped", "", "skipped: " + describe_data(window), window.steps});
  mark_checkpoints(run, chart);
  for (const Attempt& attempt : run.history.attempts()) add_curves(chart, attempt, attempt.loss, "c0");
  if (chart.is_empty()) {  // A run without a Manager logs no steps, so its checkpoints' losses are drawn.
    Chart::Curve& curve = chart.curves.emplace_back("c0");
    for (const CheckpointInfo& info : run.checkpoints) {
      if (info.live && info.metadata && info.metadata->loss)
        curve.points.push_back({info.step, *info.metadata->loss});
    }
  }
  return figure(
      chart,
      R"(<span><b class="minor">●</b> minor</span><span><b class="major">◆</b> major</span>)"
      R"(<span><b class="emergency">▲</b> emergency</span><span><b class="minor pruned">●</b> pruned</span>)"
      R"(<span><b class="spike">│</b> spike</span><span><b class="restart">┊</b> restart</span>)"
      R"(<span><b class="abandoned">━</b> abandoned</span>)" +
          std::string(run.skipped.empty() ? "" : R"(<span><b class="skipped">█</b> skipped data</span>)"));
}

}  // namespace

std::string charts_of(const RunRecord& run) {
  Chart blank = blank_chart(run);
  std::string html = loss_figure(run, blank) + R"(<div class="pairs">)";
  blank.width /= 2;
  const auto titled = [&](std::string title) {
    Chart chart = blank;
    chart.title = std::move(title);
    return chart;
  };
  html += readings_figure(run, titled("Memory, GiB"), &Attempt::memory, 1 << 30);
  html += readings_figure(run, titled("Temperature, °C"), &Attempt::temperature, 1);
  Chart step_time = titled("Step time, seconds");
  std::map<std::string, Chart> metrics;
  for (const Attempt& attempt : run.history.attempts()) {
    add_curves(step_time, attempt, attempt.step_seconds, "c0");
    for (const auto& [name, points] : attempt.metrics) {
      if (metrics.size() < most_metrics || metrics.contains(name))
        add_curves(metrics.try_emplace(name, titled(name)).first->second, attempt, points, "c0");
    }
  }
  html += figure(step_time);
  for (const auto& [name, chart] : metrics) html += figure(chart);
  return html + "</div>";
}

}  // namespace ckpt::cli
