// Measures what after_step costs from C++ when no save is due.
#include <fmt/format.h>

#include "ckpt/ckpt.hpp"
#include "measure.hpp"

namespace {

double mean_microseconds(const std::filesystem::path& folder, int steps,
                         std::chrono::microseconds step_time) {
  ckpt::Manager manager(folder);
  ckpt::Progress at = manager.resume();
  double total = 0;
  for (int step = 0; step <= steps; ++step) {
    for (const auto end = std::chrono::steady_clock::now() + step_time;
         std::chrono::steady_clock::now() < end;) {
    }
    at.advance();
    const double seconds = seconds_for([&] { manager.after_step(at, {.loss = 1.0}); });
    if (step > 0) total += seconds;  // the first call is left out, because it looks for the devices
  }
  return 1e6 * total / steps;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::filesystem::path root = new_folder_in(argc > 1 ? argv[1] : ".");
    fmt::print(
        "after_step from C++: {:.2f} us back to back, {:.1f} us with 1 ms steps, "
        "{:.1f} us with 10 ms steps\n",
        mean_microseconds(root / "a", 1'000'000, {}),
        mean_microseconds(root / "b", 2000, std::chrono::milliseconds(1)),
        mean_microseconds(root / "c", 200, std::chrono::milliseconds(10)));
    std::filesystem::remove_all(root);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ckpt-bench-idle: %s\n", error.what());
    return 1;
  }
}
