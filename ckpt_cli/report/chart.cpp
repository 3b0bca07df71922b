#include "chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "html.hpp"

namespace ckpt::cli {
namespace {

constexpr double left_margin = 62, right_margin = 24, top_margin = 24, bottom_margin = 22;
constexpr double largest_drawn = 1e300;

bool is_drawn(double value) { return std::abs(value) < largest_drawn; }

// Maps values to pixels.
struct Axis {
  double lowest, highest, first_pixel, last_pixel;
  bool is_logarithmic = false;

  double operator()(double value) const {
    const auto scaled = [&](double it) { return is_logarithmic ? std::log10(it) : it; };
    return first_pixel +
           (last_pixel - first_pixel) * (scaled(value) - scaled(lowest)) / (scaled(highest) - scaled(lowest));
  }

  std::vector<double> ticks(double least_gap = 0) const {
    constexpr int most = 6;
    const double low = is_logarithmic ? std::log10(lowest) : lowest,
                 high = is_logarithmic ? std::log10(highest) : highest;
    const double rough = std::max((high - low) / most, is_logarithmic ? 1 : least_gap);
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    const double gap = unit * (rough <= unit ? 1 : rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    std::vector<double> values;
    for (int count = 0; count <= most; ++count) {
      const double tick = (std::ceil(low / gap) + count) * gap;
      if (tick <= high) values.push_back(is_logarithmic ? std::pow(10, tick) : tick);
    }
    for (int decade = 0; is_logarithmic && high - low < 3 && decade < 4; ++decade) {
      const double between = 3 * std::pow(10, std::floor(low) + decade);
      if (between >= lowest && between <= highest) values.push_back(between);
    }
    return values;
  }
};

Axis value_axis(const Chart& chart) {
  Axis axis{largest_drawn, -largest_drawn, chart.height - bottom_margin, top_margin};
  for (const Chart::Curve& curve : chart.curves) {
    for (const auto& [step, value] : curve.points) {
      if (!is_drawn(value)) continue;
      axis.lowest = std::min(axis.lowest, value);
      axis.highest = std::max(axis.highest, value);
    }
  }
  if (axis.lowest > axis.highest) axis.lowest = axis.highest = 0;
  axis.is_logarithmic = axis.lowest > 0 && axis.highest > 10 * axis.lowest;
  if (axis.is_logarithmic) return axis;
  const double room = std::max({(axis.highest - axis.lowest) / 20, std::abs(axis.highest) / 100, 1e-12});
  axis.lowest -= room;
  axis.highest += room;
  return axis;
}

// Of the points in one column of pixels, only the lowest and the highest are drawn.
std::string path_through(const std::vector<internal::Point>& points, const Axis& x, const Axis& y) {
  std::string path;
  bool is_joined = false;
  const auto column_of = [&](std::size_t it) { return std::round(x(static_cast<double>(points[it].step))); };
  for (std::size_t next = 0; next < points.size();) {
    if (!is_drawn(points[next].value)) {
      is_joined = false;
      ++next;
      continue;
    }
    const double column = column_of(next);
    double lowest = points[next].value, highest = lowest;
    for (; next < points.size() && column_of(next) == column && is_drawn(points[next].value); ++next) {
      lowest = std::min(lowest, points[next].value);
      highest = std::max(highest, points[next].value);
    }
    path += fmt::format("{}{} {:.1f}V{:.1f}", std::exchange(is_joined, true) ? 'L' : 'M', column, y(highest),
                        y(lowest));
  }
  return path;
}

std::string shape_of(const Chart::Mark& mark, const Axis& x, const Axis& y) {
  const double at = x(static_cast<double>(mark.step)), top = top_margin - 4;
  if (!mark.symbol.empty())
    return fmt::format(R"(<text x="{:.1f}" y="14" text-anchor="middle">{}</text>)", at, mark.symbol);
  if (mark.steps == 0) return fmt::format(R"(<path d="M{:.1f} {}V{}"/>)", at, top, y.first_pixel);
  const double end = std::min(x(static_cast<double>(mark.step + mark.steps)), x.last_pixel);
  return fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}"/>)", at, top,
                     std::max(end - at, 3.0), y.first_pixel - top);
}

}  // namespace

bool Chart::is_empty() const {
  return std::ranges::all_of(curves, [](const Curve& it) { return it.points.empty(); });
}

std::string Chart::svg() const {
  const Axis x{static_cast<double>(first_step), static_cast<double>(std::max(last_step, first_step + 1)),
               left_margin, width - right_margin};
  const Axis y = value_axis(*this);
  std::string text =
      fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", width, height, html_text(title));
  for (const double tick : y.ticks()) {
    text += fmt::format(
        R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:.4g}</text>)",
        x.first_pixel, y(tick), x.last_pixel, left_margin - 8, y(tick) + 4, tick);
  }
  for (const double tick : x.ticks(1))
    text += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x(tick), height - 5,
                        tick);
  for (const Curve& curve : curves)
    text += fmt::format(R"(<path class="curve {}" d="{}"/>)", curve.style, path_through(curve.points, x, y));
  for (const Mark& mark : marks)
    text += fmt::format(R"(<g class="mark {}"><title>{}</title>{}</g>)", mark.style, html_text(mark.tip),
                        shape_of(mark, x, y));
  return text + "</svg>";
}

}  // namespace ckpt::cli
