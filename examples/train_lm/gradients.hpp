#pragma once

#include <torch/torch.h>

#include <cstdlib>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

// Averages gradients across ranks. It goes through torchrun's store, which every LibTorch can reach and
// which is fast enough for this model; a real trainer would use NCCL.
class GradientExchange {
 public:
  GradientExchange(std::int64_t rank, std::int64_t ranks) : rank_(rank), ranks_(ranks) {
    if (ranks == 1) return;
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(std::stoi(variable("MASTER_PORT")));
    store_ = c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), options);
  }

  void average(const std::vector<torch::Tensor>& parameters) {
    if (ranks_ == 1) return;
    std::vector<torch::Tensor> gradients;
    gradients.reserve(parameters.size());
    for (const torch::Tensor& parameter : parameters) gradients.push_back(parameter.grad().view(-1));
    const torch::Tensor own = torch::cat(gradients).cpu();
    const auto* bytes = static_cast<const std::uint8_t*>(own.const_data_ptr());
    store_->set(key(++round_, rank_), std::vector(bytes, bytes + own.nbytes()));

    torch::Tensor sum = torch::zeros_like(own);
    for (std::int64_t rank = 0; rank < ranks_; ++rank)
      sum += torch::from_blob(store_->get(key(round_, rank)).data(), own.sizes());
    store_->deleteKey(key(round_ - 1, rank_));
    std::int64_t first = 0;
    for (torch::Tensor& gradient : gradients) {
      gradient.copy_(sum.narrow(0, first, gradient.numel()) / ranks_);
      first += gradient.numel();
    }
  }

 private:
  static std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
  }

  // The key includes the restart count, because the store keeps its keys when torchrun restarts the job.
  static std::string key(std::int64_t round, std::int64_t rank) {
    return c10::str("gradients/", variable("TORCHELASTIC_RESTART_COUNT"), "/", round, "/", rank);
  }

  std::int64_t rank_;
  std::int64_t ranks_;
  std::int64_t round_ = 0;
  c10::intrusive_ptr<c10d::Store> store_;
};
