#include <ATen/MemoryOverlap.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_set>

#include "adapter.hpp"

namespace ckpt {
namespace internal {
namespace {

// Collects tensors in the order of PyTorch's state_dict: a module's parameters, its buffers, then its
// children.
void collect(const torch::nn::Module& module, const std::string& prefix, NamedTensors& tensors) {
  for (const auto& own : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& item : own) tensors.emplace_back(prefix + item.key(), item.value());
  }
  for (const auto& child : module.named_children())
    collect(*child.value(), prefix + child.key() + ".", tensors);
}

at::Tensor backup_of(const at::Tensor& buffer) {
  try {
    return buffer.detach().clone();
  } catch (const c10::OutOfMemoryError&) {
    return buffer.detach().cpu();
  }
}

// Buffers are stored per rank, because each rank's forward passes update its own.
Value as_per_rank(const Value& buffer) {
  if (!buffer.get_if<TensorView>()) return buffer;
  TensorView view = buffer.as<TensorView>();
  view.per_rank = true;
  return view;
}

// Returns the weights of embeddings with max_norm. The forward pass changes them, so they are not steady.
std::unordered_set<const void*> renormalized_weights(const torch::nn::Module& root) {
  std::unordered_set<const void*> weights;
  const auto add_if_renormalized = [&](const auto* embedding) {
    if (embedding && embedding->options.max_norm()) weights.insert(embedding->weight.unsafeGetTensorImpl());
  };
  add_if_renormalized(root.as<torch::nn::Embedding>());
  add_if_renormalized(root.as<torch::nn::EmbeddingBag>());
  for (const auto& child : root.children()) weights.merge(renormalized_weights(*child));
  return weights;
}

class ModuleState final : public TorchState {
 public:
  explicit ModuleState(std::shared_ptr<torch::nn::Module> module) : module_(std::move(module)) {}

  bool holds_weights() const override { return true; }

  Value capture() override {
    Map state;
    std::unordered_set<const void*> buffers;
    for (const at::Tensor& buffer : module_->buffers()) buffers.insert(buffer.unsafeGetTensorImpl());
    const auto unsteady = renormalized_weights(*module_);
    for (const auto& [name, tensor] : tensors()) {
      const void* identity = tensor.unsafeGetTensorImpl();
      try {
        state.set(name, buffers.contains(identity)    ? as_per_rank(capture_tensor(tensor))
                        : unsteady.contains(identity) ? capture_tensor(tensor)
                                                      : capture_steady(tensor));
      } catch (const Error& error) {
        throw Error(error.code(), name + ": " + error.what());
      }
    }
    return state;
  }

  std::function<std::optional<std::string>()> watch() override {
    const auto unsteady = renormalized_weights(*module_);
    NamedTensors parameters;
    for (const auto& item : module_->named_parameters()) {
      if (!unsteady.contains(item.value().unsafeGetTensorImpl()))
        parameters.emplace_back(item.key(), item.value());
    }
    return watch_versions(std::move(parameters));
  }

  void check(const Value& saved, Check& check) override {
    const Map& entries = saved.as<Map>();
    std::unordered_set<std::string> names;
    std::unordered_set<const void*> present;
    for (const auto& [name, tensor] : tensors()) {
      if (entries.find(name)) present.insert(tensor.unsafeGetTensorImpl());
    }
    for (const auto& [name, tensor] : tensors()) {
      names.insert(name);
      const Value* entry = entries.find(name);
      // Other formats leave out the second name of a tied tensor, and a bias that is switched off.
      const bool is_implied = !entry && (!tensor.defined() || present.contains(tensor.unsafeGetTensorImpl()));
      if (!check.wanted(name) || is_implied) continue;
      if (entry) {
        check_tensor(name, *entry, tensor, check);
      } else {
        check.mismatch(name, "is not in the checkpoint");
      }
    }
    for (const auto& [key, entry] : entries) {
      const std::string name = to_string(key);
      const auto* tagged = entry.get_if<Tagged>();
      if (tagged && tagged->tag() == "torch.metadata") continue;  // Only Python's modules have versions.
      if (!names.contains(name) && check.wanted(name)) check.mismatch(name, "is only in the checkpoint");
    }
  }

  void restore(const Value& saved, Loader& loader) override {
    for (const auto& [name, tensor] : tensors()) {
      const Value* entry = saved.as<Map>().find(name);
      if (entry && loader.wanted(name)) restore_tensor(*entry, tensor, loader);
    }
  }

  // A forward pass may update buffers, such as BatchNorm's, before it fails. So the buffers are backed up.
  std::function<void()> mark() override {
    std::vector<std::pair<at::Tensor, at::Tensor>> backups;
    for (const at::Tensor& buffer : module_->buffers()) backups.emplace_back(buffer, backup_of(buffer));
    return [this, backups = std::move(backups)] {
      const at::NoGradGuard no_grad;
      for (at::Tensor& parameter : module_->parameters()) parameter.mutable_grad().reset();
      for (const auto& [buffer, backup] : backups) {
        // An expanded buffer can't be written to, so it has not changed.
        const bool is_expanded =
            buffer.layout() == at::kStrided && at::has_internal_overlap(buffer) == at::MemOverlap::Yes;
        if (!is_expanded) buffer.copy_(backup);
      }
    };
  }

 private:
  NamedTensors tensors() const {
    NamedTensors found;
    collect(*module_, "", found);
    return found;
  }

  std::shared_ptr<torch::nn::Module> module_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Stateful> state_of(std::shared_ptr<torch::nn::Module> module) {
  if (!module) throw Error(ErrorCode::invalid_argument, "the module is null");
  return std::make_shared<internal::ModuleState>(std::move(module));
}

std::shared_ptr<Stateful> state_of(torch::nn::Module& module) {
  return state_of(std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), &module));
}

}  // namespace ckpt
