#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ckpt/metadata.hpp"
#include "formats/native/sealed_json.hpp"

namespace ckpt::internal {

// A place in a run's data. It names the next batch, as Progress does.
struct DataPlace {
  std::int64_t epoch = 0;
  std::int64_t batch_index = 0;
  std::int64_t epoch_samples = 0;

  // The samples are left out, because ranks with batches of different sizes count them differently.
  std::pair<std::int64_t, std::int64_t> batch() const { return {epoch, batch_index}; }
  bool operator==(const DataPlace&) const = default;
};

inline DataPlace place_of(const Progress& at) { return {at.epoch, at.batch_index, at.epoch_samples}; }

inline Progress position_at(std::int64_t step, const DataPlace& place) {
  return {step, place.epoch, place.batch_index, 0, place.epoch_samples};
}

// A stretch of data that a run leaves out, because its loss diverged there.
struct Window {
  DataPlace from{};        // The first batch that is left out.
  DataPlace to{};          // The first batch after those.
  std::int64_t step = 0;   // The run gets to `from` after this step.
  std::int64_t steps = 0;  // How many steps the batches would have made.
  std::int64_t reach = 0;  // A divergence that begins by this step shows that the window has not helped.
  std::int64_t tries = 1;
  std::int64_t world_size = 1;  // The number of ranks for which the batches are counted.

  bool operator==(const Window&) const = default;
};

// The windows of a live line, in the order of the data. No two of them touch.
using Windows = std::vector<Window>;

Json window_to_json(const Window& window);
Window window_from_json(const Json& json);

// These write and read the field `skipped` of an object. It is absent if there is no window.
void put_windows(Json& object, const Windows& windows);
Windows windows_in(const Json& object);

}  // namespace ckpt::internal
