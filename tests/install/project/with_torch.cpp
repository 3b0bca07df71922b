#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <ckpt/torch.hpp>

int main(int /*argc*/, char** argv) {
  torch::manual_seed(0);
  torch::nn::Linear model(4, 1);
  torch::optim::AdamW optimizer(model->parameters());
  ckpt::Manager manager(argv[1], {.every = 20});
  manager.track("model", ckpt::state_of(model));
  manager.track("optimizer", ckpt::state_of(optimizer));
  for (ckpt::Progress at = manager.resume(); at.step < std::stoi(argv[2]);) {
    optimizer.zero_grad();
    model(torch::randn({8, 4})).square().mean().backward();
    optimizer.step();
    at.advance(8);
    manager.after_step(at);
  }
  manager.close();
}
