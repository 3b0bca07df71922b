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

// LibTorch's objects as Stateful. What is passed by reference must outlive the Manager's last call.
namespace ckpt {

// Parameters and buffers, under the names of PyTorch's state_dict. They are restored in place.
std::shared_ptr<Stateful> state_of(torch::nn::Module& module);
std::shared_ptr<Stateful> state_of(std::shared_ptr<torch::nn::Module> module);

template <typename Contained>
std::shared_ptr<Stateful> state_of(const torch::nn::ModuleHolder<Contained>& module) {
  return state_of(std::shared_ptr<torch::nn::Module>(module.ptr()));
}

// SGD, Adam, AdamW, Adagrad, RMSprop or LBFGS, with the options of every group. Parameters are matched by
// position; given the model, by name, so that their order may change.
std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer);
std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer, const torch::nn::Module& model);

// The step count. The learning rate is the optimizer's; track a subclass's own variables by themselves.
std::shared_ptr<Stateful> state_of(torch::optim::LRScheduler& scheduler);
std::shared_ptr<Stateful> state_of(torch::optim::ReduceLROnPlateauScheduler& scheduler);

// Restored in place. An undefined tensor gets what was saved, on the CPU.
std::shared_ptr<Stateful> state_of(torch::Tensor& tensor);

// The default generators need no tracking.
std::shared_ptr<Stateful> state_of(at::Generator generator);

// For a Stateful of your own, and for Checkpoint::read_into. The view keeps the tensor's memory alive.
TensorView view_of(const torch::Tensor& tensor);

// A shuffle that depends only on the seed and the epoch, and so has no state to save. reset(), which
// torch::data's loader calls as it begins an epoch, makes the next batch the one that `at` then names.
class ShuffleSampler final : public torch::data::samplers::Sampler<> {
 public:
  ShuffleSampler(std::size_t size, const Progress& at, std::uint64_t seed = 0);
  ShuffleSampler(std::size_t size, Progress&& at, std::uint64_t seed = 0) = delete;

  void reset(std::optional<std::size_t> new_size = std::nullopt) override;

  // Nothing at the end of the epoch. The last batch may be short. Each rank gets batches of its own, and all
  // get as many samples: if the last ones do not divide evenly, the epoch's first make up the number.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  // These do nothing: the place is in Progress.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  std::size_t size_;
  const Progress* at_;
  std::uint64_t seed_;
  std::int64_t epoch_ = 0;
  std::optional<std::size_t> position_;  // taken from `at` with the first batch
};

}  // namespace ckpt
