#include "manager/tracked.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt {
namespace {

void add_device(Devices& found, const std::shared_ptr<Device>& device) {
  if (device && std::ranges::find(found, device) == found.end()) found.push_back(device);
}

void add_devices_of(const Value& tree, Devices& found) {
  internal::for_each_leaf(tree, "", [&](const std::string& /*path*/, const Value& leaf) {
    if (const auto* view = leaf.get_if<TensorView>()) add_device(found, view->device);
  });
}

}  // namespace

Devices Stateful::devices() {
  Devices found;
  add_devices_of(capture(), found);
  return found;
}

}  // namespace ckpt

namespace ckpt::internal {

void Tracked::add(std::string name, std::shared_ptr<Stateful> state) {
  if (name.empty() || name == rng_name || name.find('.') != std::string::npos) {
    fail(ErrorCode::invalid_argument, "can't track '{}': a name is not empty, has no dot, and is not '{}'",
         name, rng_name);
  }
  if (!state) fail(ErrorCode::invalid_argument, "can't track '{}': the state is null", name);
  if (std::ranges::find(parts, name, &Part::name) != parts.end()) {
    fail(ErrorCode::invalid_argument, "'{}' is tracked already", name);
  }
  if (!runtime) runtime = state->runtime();
  parts.push_back({std::move(name), std::move(state)});
}

Map Tracked::capture() {
  Map tree;
  Devices found;
  for (const auto& [name, state] : parts) {
    Value value = with_context(name, [&] { return state->capture(); });
    add_devices_of(value, found);
    tree.set(name, std::move(value));
  }
  devices = std::move(found);
  if (runtime) tree.set(std::string(rng_name), runtime->capture_rng(devices));
  return tree;
}

void Tracked::find_devices() {
  Devices found;
  for (const auto& [name, state] : parts) {
    for (const auto& device : with_context(name, [&] { return state->devices(); })) add_device(found, device);
  }
  devices = std::move(found);
}

std::function<void()> Tracked::mark() const {
  std::vector<std::function<void()>> undos;
  for (const Part& part : parts) {
    if (auto undo = part.state->mark()) undos.push_back(std::move(undo));
  }
  if (runtime)
    undos.emplace_back([this, rng = runtime->capture_rng(devices)] { runtime->restore_rng(rng, devices); });
  return [undos = std::move(undos)] {
    for (const auto& undo : undos) undo();
  };
}

}  // namespace ckpt::internal
