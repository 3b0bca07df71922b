#pragma once

#include <torch/torch.h>

#include <ckpt/torch.hpp>
#include <random>

// LibTorch's logging header has a CHECK of its own.
#undef CHECK
#include "support/process.hpp"

inline bool same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  const auto bytes = [](const torch::Tensor& it) {
    return it.detach().cpu().contiguous().flatten().clone().view(torch::kUInt8);
  };
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && (a.numel() == 0 || bytes(a).equal(bytes(b)));
}

inline bool same_state(const torch::nn::Module& a, const torch::nn::Module& b) {
  return std::ranges::equal(a.parameters(), b.parameters(), same_bits) &&
         std::ranges::equal(a.buffers(), b.buffers(), same_bits);
}

// Its forward pass moves buffers and draws random numbers.
inline torch::nn::Sequential small_net() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.3), nn::Tanh(), nn::Linear(8, 1));
}

// A module of loose tensors.
struct Bag : torch::nn::Module {
  explicit Bag(const std::vector<torch::Tensor>& tensors) {
    for (std::size_t i = 0; i < tensors.size(); ++i) register_buffer("t" + std::to_string(i), tensors[i]);
  }
};

inline void save_and_restore(const std::shared_ptr<ckpt::Stateful>& from,
                             const std::shared_ptr<ckpt::Stateful>& into, bool async = true) {
  const TempDir temp;
  {
    ckpt::Manager manager(temp.path, {.async = async, .log = [](ckpt::LogLevel, std::string_view) {}});
    manager.track("it", from);
    manager.save({.step = 1});
    manager.wait();
  }
  ckpt::Manager manager(temp.path);
  manager.track("it", into);
  manager.resume({.accept_unhealthy = true});
}

// Parses the trainer's log into the loss of each step.
inline std::map<std::int64_t, std::string> losses_in(const std::string& log) {
  std::map<std::int64_t, std::string> losses;
  std::istringstream lines(log);
  std::int64_t step = 0;
  for (std::string word, loss; lines >> word >> step >> word >> loss;) losses[step] = loss;
  return losses;
}

inline const fs::path fixed_text = TEST_SOURCE_DIR "/support/fixed_text";

inline std::string train_lm(const fs::path& directory, const std::string& flags) {
  return "ckpt-train-lm --data " + shell_word(fixed_text / "text.txt") + " --dir " + shell_word(directory) +
         " " + flags;
}

// Makes a command's own calls of ckpt-train-lm train on the fixed text.
inline std::string with_fixed_text(const std::string& command) {
  return "PATH=" + shell_word(fixed_text) + ":$PATH; " + command;
}

inline nlohmann::json stored_state(const fs::path& directory) {
  return run_ckpt({"inspect", directory, "--json"}).json().at("state");
}
