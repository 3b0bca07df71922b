#include "progress.hpp"

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "output.hpp"

namespace ckpt::cli {

ProgressBar::ProgressBar(std::string label, std::string if_interrupted)
    : label_(std::move(label)), if_interrupted_(std::move(if_interrupted)), signals_({SIGINT, SIGTERM}) {}

void ProgressBar::erase() {
  if (std::exchange(is_drawn_, false)) std::fputs("\r\033[K", stderr);
}

Logger ProgressBar::logger() {
  return [this](LogLevel level, std::string_view message) {
    if (level == LogLevel::info) return;
    erase();
    print_warning(message);
  };
}

ProgressReport ProgressBar::report() {
  return [this, is_terminal = isatty(STDERR_FILENO)](std::uint64_t done, std::uint64_t total) {
    if (signals_.take()) throw std::runtime_error("interrupted; " + if_interrupted_);
    const auto now = std::chrono::steady_clock::now();
    if (!is_terminal || now < next_drawing_ || total == 0) return;
    next_drawing_ = now + std::chrono::milliseconds(100);
    constexpr int width = 30;
    const double fraction = static_cast<double>(done) / static_cast<double>(total);
    const std::string filled(static_cast<std::size_t>(fraction * width), '#');
    std::fputs(fmt::format("\r{} [{:<{}}] {:3.0f}%", label_, filled, width, 100 * fraction).c_str(), stderr);
    is_drawn_ = true;
  };
}

}  // namespace ckpt::cli
