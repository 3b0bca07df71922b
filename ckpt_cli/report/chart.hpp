#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "api/events.hpp"

namespace ckpt::cli {

// A chart of values against training steps. Each `style` is a list of the page's CSS classes.
struct Chart {
  struct Curve {
    std::string style;
    std::vector<internal::Point> points;
  };
  struct Mark {
    std::int64_t step;
    std::string style;
    std::string symbol;  // This is drawn above the plot. Without it, the mark is a vertical line.
    std::string tip;
    std::int64_t steps = 0;  // With this, the mark is a band over that many steps.
  };

  std::string title;
  std::int64_t first_step = 0;
  std::int64_t last_step = 1;
  int width = 960;
  int height = 170;
  std::vector<Curve> curves{};
  std::vector<Mark> marks{};

  bool is_empty() const;
  std::string svg() const;
};

}  // namespace ckpt::cli
