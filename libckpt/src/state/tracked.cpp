#include "state/tracked.hpp"

#include <algorithm>
#include <new>
#include <unordered_set>

#include "formats/fail.hpp"
#include "formats/native/index.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/tagged.hpp"
#include "formats/tree/walk.hpp"
#include "health/out_of_memory.hpp"
#include "pipeline/scattered.hpp"
#include "store/model_files.hpp"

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

TensorBytes sum_tensor_bytes(const Value& tree) {
  TensorBytes bytes;
  std::unordered_set<const void*> seen;
  for_each_leaf(tree, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* view = leaf.get_if<TensorView>();
    if (!view || !seen.insert(view->data).second) return;
    const std::uint64_t size = checked_byte_size(view->dtype, view->shape).value_or(0);
    if (view->shard) {
      bytes.own += size / static_cast<std::uint64_t>(std::max(view->shard->copies, 1));
    } else {
      (view->per_rank ? bytes.own : bytes.replicated) += size;
    }
  });
  return bytes;
}

void Tracked::add(std::string name, std::shared_ptr<Stateful> state, Scope scope) {
  if (is_restored_)
    fail(ErrorCode::invalid_state,
         "'{}' is tracked after resume(), which would leave it unrestored; track it before resume()", name);
  if (name.empty() || name == rng_name || name == ranks_name ||
      (name.find('.') != std::string::npos && name != model_files_name)) {
    fail(ErrorCode::invalid_argument,
         "can't track '{}': a name must not be empty, contain a dot, or be '{}' or '{}'", name, rng_name,
         ranks_name);
  }
  if (!state) fail(ErrorCode::invalid_argument, "can't track '{}': the state is null", name);
  if (std::ranges::find(parts_, name, &Part::name) != parts_.end()) {
    fail(ErrorCode::invalid_argument, "'{}' is tracked already", name);
  }
  if (!runtime_) runtime_ = state->runtime();
  parts_.push_back({std::move(name), std::move(state), scope});
}

Map Tracked::capture() {
  Map tree;
  Devices found;
  for (const auto& [name, state, scope] : parts_) {
    Value value = with_context(name, [&] { return state->capture(); });
    add_devices_of(value, found);
    const bool is_own = scope == Scope::per_rank || content_if(value, partial_tag);
    if (is_own) mark_per_rank(value);
    tree.set(name, std::move(value));
  }
  devices_ = std::move(found);
  if (runtime_) tree.set(std::string(rng_name), runtime_->capture_rng(devices_));
  return tree;
}

void Tracked::find_devices() {
  Devices found;
  for (const auto& [name, state, scope] : parts_) {
    for (const auto& device : with_context(name, [&] { return state->devices(); })) add_device(found, device);
  }
  devices_ = std::move(found);
}

std::uint64_t Tracked::bytes_to_stage(int ranks) const {
  std::uint64_t total = 0;
  for (const auto& [name, state, scope] : parts_) {
    auto* const reports = dynamic_cast<ReportsSize*>(state.get());
    if (!reports) continue;
    const TensorBytes bytes = reports->tensor_bytes();
    total += bytes.own + bytes.replicated / static_cast<std::uint64_t>(scope == Scope::per_rank ? 1 : ranks);
  }
  return total;
}

std::optional<std::string> Tracked::out_of_memory_cause(const std::exception& error) const {
  const auto* ours = dynamic_cast<const Error*>(&error);
  const std::string_view text = error.what();
  const bool words_count = !dynamic_cast<const TranslatesOutOfMemory*>(runtime_.get());
  const bool is_out_of_memory =
      dynamic_cast<const std::bad_alloc*>(&error) ||
      (ours ? ours->code() == ErrorCode::out_of_memory : words_count && says_out_of_memory(text)) ||
      (runtime_ && runtime_->is_out_of_memory(error));
  if (is_out_of_memory) return std::string(out_of_memory_line(text));
  try {
    std::rethrow_if_nested(error);
  } catch (const std::exception& nested) {
    return out_of_memory_cause(nested);
  }
  return std::nullopt;
}

ChangeWatch Tracked::watch() const {
  ChangeWatch all;
  std::vector<std::pair<std::string, std::function<std::optional<std::string>()>>> watches;
  for (const Part& part : parts_) {
    auto changed = part.state->watch();
    if (!changed) continue;
    watches.emplace_back(part.name, std::move(changed));
    if (!dynamic_cast<const ThreadSafeWatch*>(part.state.get())) all.is_thread_safe = false;
  }
  all.find_changed = [watches = std::move(watches)]() -> std::optional<std::string> {
    for (const auto& [name, changed] : watches) {
      if (const auto key = changed()) return child_path(name, *key);
    }
    return std::nullopt;
  };
  return all;
}

std::function<void()> Tracked::mark() const {
  std::vector<std::function<void()>> undos;
  for (const Part& part : parts_) {
    if (auto undo = part.state->mark()) undos.push_back(std::move(undo));
  }
  if (runtime_)
    undos.emplace_back(
        [this, rng = runtime_->capture_rng(devices_)] { runtime_->restore_rng(rng, devices_); });
  return [undos = std::move(undos)] {
    for (const auto& undo : undos) undo();
  };
}

}  // namespace ckpt::internal
