#pragma once

#include "ckpt/torch.hpp"

// What the adapter's files share.
namespace ckpt::internal {

// One object per device; null for the CPU.
std::shared_ptr<Device> device_for(at::Device device);
std::optional<at::Device> torch_device_of(const Device& device);

std::shared_ptr<Runtime> torch_runtime();

// Over the store that torchrun names. Null if this LibTorch was built without c10d.
std::shared_ptr<Ranks> launcher_ranks();

Bytes generator_state(const at::Generator& generator);
void set_generator_state(at::Generator generator, const Bytes& state);

// None for an undefined tensor. Sparse and quantized tensors become tagged nodes of plain ones.
Value capture_tensor(const at::Tensor& tensor);
void check_tensor(const std::string& key, const Value& saved, const at::Tensor& live, Check& check);
void restore_tensor(const Value& saved, const at::Tensor& live, Loader& loader);

// A tensor for what was saved, on `device`. It is filled once the loader has waited.
at::Tensor new_tensor(const Value& saved, at::Device device, Loader& loader);

// The one number of a tensor in host memory.
double scalar_of(const TensorView& view);

// The shape of a saved tensor of any layout.
Shape saved_shape(const Value& saved);

// A parameter or an optimizer's tensor.
Value capture_steady(const at::Tensor& tensor);

// For Stateful::watch, by version counters. The captured views keep the memory alive.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
std::function<std::optional<std::string>()> watch_versions(NamedTensors tensors);

class TorchState : public Stateful {
 public:
  std::shared_ptr<Runtime> runtime() final { return torch_runtime(); }
};

}  // namespace ckpt::internal
