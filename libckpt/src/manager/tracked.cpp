#include "manager/tracked.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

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
    for_each_leaf(value, "", [&](const std::string& /*path*/, const Value& leaf) {
      const auto* view = leaf.get_if<TensorView>();
      if (view && view->device && std::ranges::find(found, view->device) == found.end())
        found.push_back(view->device);
    });
    tree.set(name, std::move(value));
  }
  devices = std::move(found);
  if (runtime) tree.set(std::string(rng_name), runtime->capture_rng(devices));
  return tree;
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
