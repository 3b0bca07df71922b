#pragma once

#include "ckpt/torch.hpp"

// Declarations that several files of the LibTorch adapter use.
namespace ckpt::internal {

// Returns the same object for every call with the same device, and null for the CPU.
std::shared_ptr<Device> device_for(at::Device device);
std::optional<at::Device> torch_device_of(const Device& device);

std::shared_ptr<Runtime> torch_runtime();

// Connects to the key-value store that torchrun names in the environment. Returns null if this LibTorch was
// built without c10d.
std::shared_ptr<Ranks> launcher_ranks();

Bytes generator_state(const at::Generator& generator);
void set_generator_state(at::Generator generator, const Bytes& state);

// An undefined tensor is captured as none. A sparse or quantized tensor becomes a tagged node that holds
// plain tensors.
Value capture_tensor(const at::Tensor& tensor);
void check_tensor(const std::string& key, const Value& saved, const at::Tensor& live, Check& check);
void restore_tensor(const Value& saved, const at::Tensor& live, Loader& loader);

// Creates a tensor on `device` for `saved`. Its elements are valid only after the loader's queued reads have
// run.
at::Tensor new_tensor(const Value& saved, at::Device device, Loader& loader);

// Returns the value of a one-element tensor in host memory.
double scalar_of(const TensorView& view);

// Returns the shape of a saved tensor, whether it is dense, sparse or quantized.
Shape saved_shape(const Value& saved);

// Captures a parameter or an optimizer's tensor. If it is plain and not a scalar, the view is marked as
// steady, so that an overlapped save may copy it late.
Value capture_steady(const at::Tensor& tensor);

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// Implements Stateful::watch() with the tensors' version counters. The captured views keep the memory alive.
std::function<std::optional<std::string>()> watch_versions(NamedTensors tensors);

class TorchState : public Stateful, public ThreadSafeWatch, public ReportsSize {
 public:
  TensorBytes tensor_bytes() final { return sum_tensor_bytes(capture()); }
  std::shared_ptr<Runtime> runtime() final { return torch_runtime(); }
};

}  // namespace ckpt::internal
