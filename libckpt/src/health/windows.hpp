#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/window.hpp"

// The rules for leaving out the data at which a loss diverged: which window that is, and how a run gets past
// it. They do no I/O.
namespace ckpt::internal {

inline constexpr std::int64_t most_tries = 3;

// The steps whose data a new window is to cover, on the line that has diverged.
struct WindowSteps {
  std::int64_t after = 0;  // The last step before them.
  std::int64_t last = 0;
  std::int64_t steps = 0;  // Their number, together with the steps of a window that lies among them.
  std::int64_t reach = 0;
  std::int64_t tries = 1;
};

// Plans the window for a spike whose first raised loss came at `first_raised`, and which was seen at the step
// `seen`. If one of `windows` was made for a divergence there, the new one is at least twice as long.
WindowSteps plan_window(std::int64_t first_raised, std::int64_t seen, const Windows& windows);

// Finds the data of those steps. `known` has positions of the line, in any order. Between and beyond them,
// each step is taken to use the same number of batches, and each epoch to have the same length.
Window locate_window(const WindowSteps& plan, std::vector<Progress> known, const Windows& windows);

// Returns the window without its part before `start`, for a run that can't go back any further.
Window starting_at(Window window, const Progress& start);

// Returns `windows` with `added` among them. It replaces those that it touches, so adding it again changes
// nothing.
Windows with_window(Windows windows, Window added);

// Whether the next batch of `at` is one that the window leaves out.
bool is_inside(const Progress& at, const Window& window);

// Returns the position after the window, for an `at` that is inside it. `batch_samples` is the number of
// samples that all ranks now take for one batch, or 0 if that is not known.
Progress past_window(Progress at, const Window& window, std::int64_t batch_samples);

// Returns words such as "batches 89 to 119 of epoch 2".
std::string describe_data(const Window& window);

}  // namespace ckpt::internal
