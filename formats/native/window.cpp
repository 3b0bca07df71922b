#include "formats/native/window.hpp"

#include <algorithm>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* windows_field = "skipped";

// The limit leaves room to add to a count, and to double it.
std::int64_t count_in(const Json& json, const char* name) {
  const std::int64_t count = count_from_json(json.at(name));
  if (count > std::int64_t{1} << 53) fail(ErrorCode::damaged, "it has a window whose {} is {}", name, count);
  return count;
}

Json place_to_json(const DataPlace& place) {
  return {{"epoch", place.epoch}, {"batch_index", place.batch_index}, {"epoch_samples", place.epoch_samples}};
}

DataPlace place_from_json(const Json& json) {
  return {count_in(json, "epoch"), count_in(json, "batch_index"), count_in(json, "epoch_samples")};
}

}  // namespace

Json window_to_json(const Window& window) {
  return {{"from", place_to_json(window.from)},
          {"to", place_to_json(window.to)},
          {"step", window.step},
          {"steps", window.steps},
          {"reach", window.reach},
          {"tries", window.tries},
          {"world_size", window.world_size}};
}

Window window_from_json(const Json& json) {
  return {.from = place_from_json(json.at("from")),
          .to = place_from_json(json.at("to")),
          .step = count_in(json, "step"),
          .steps = count_in(json, "steps"),
          .reach = count_in(json, "reach"),
          .tries = count_in(json, "tries"),
          .world_size = std::max<std::int64_t>(count_in(json, "world_size"), 1)};
}

void put_windows(Json& object, const Windows& windows) {
  for (const Window& window : windows) object[windows_field].push_back(window_to_json(window));
}

Windows windows_in(const Json& object) {
  Windows windows;
  if (!object.contains(windows_field)) return windows;
  for (const Json& it : array_from_json(object.at(windows_field))) windows.push_back(window_from_json(it));
  return windows;
}

}  // namespace ckpt::internal
