#pragma once

#include <torch/data/samplers/base.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ckpt/ckpt.hpp"

// These overloads of state_of() let a Manager track LibTorch's objects. An object that is passed by reference
// must outlive the Manager's last call.
namespace ckpt {

// Tracks a module's parameters and buffers, under the names of PyTorch's state_dict. They are restored in
// place.
std::shared_ptr<Stateful> state_of(torch::nn::Module& module);
std::shared_ptr<Stateful> state_of(std::shared_ptr<torch::nn::Module> module);

template <typename Contained>
std::shared_ptr<Stateful> state_of(const torch::nn::ModuleHolder<Contained>& module) {
  return state_of(std::shared_ptr<torch::nn::Module>(module.ptr()));
}

// Tracks SGD, Adam, AdamW, Adagrad, RMSprop or LBFGS, including the options of every parameter group.
// Parameters are matched by position. If the model is given, they are matched by name, so their order may
// change between runs.
std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer);
std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer, const torch::nn::Module& model);

// Tracks a scheduler's counters. The learning rate is saved with the optimizer. If a subclass has variables
// of its own, track them separately.
std::shared_ptr<Stateful> state_of(torch::optim::LRScheduler& scheduler);
std::shared_ptr<Stateful> state_of(torch::optim::ReduceLROnPlateauScheduler& scheduler);

// Tracks a tensor, which is restored in place. An undefined tensor is replaced by the saved one, on the CPU.
std::shared_ptr<Stateful> state_of(torch::Tensor& tensor);

// Tracks a generator of your own. The default generators are saved without being tracked.
std::shared_ptr<Stateful> state_of(at::Generator generator);

// Returns a view of `tensor`, for use in your own Stateful or with Checkpoint::read_into(). The view keeps
// the tensor's memory alive.
TensorView view_of(const torch::Tensor& tensor);

// A sampler whose order depends only on the seed and the epoch, so it has no state to save. It keeps a
// reference to `at`: after reset(), which torch::data's loader calls at the start of each epoch, the next
// batch is the one that `at` names.
class ShuffleSampler final : public torch::data::samplers::Sampler<> {
 public:
  ShuffleSampler(std::size_t size, const Progress& at, std::uint64_t seed = 0);
  ShuffleSampler(std::size_t size, Progress&& at, std::uint64_t seed = 0) = delete;

  void reset(std::optional<std::size_t> new_size = std::nullopt) override;

  // Returns the indices of the next batch, or nullopt at the end of the epoch. The last batch may be short.
  // Each rank gets different batches, but the same number of samples: if the last samples do not divide
  // evenly among the ranks, the first ones of the epoch are repeated.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  // These two do nothing, because Progress holds the position.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  std::size_t size_;
  const Progress* at_;
  std::uint64_t seed_;
  std::int64_t epoch_ = 0;
  std::optional<std::size_t> position_;  // read from `at` when the first batch is drawn
};

}  // namespace ckpt
