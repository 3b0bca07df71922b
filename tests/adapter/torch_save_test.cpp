#include "adapter/support.hpp"

TEST_CASE("a module and an optimizer from torch::save are imported, and a trainer goes on bit for bit") {
  const auto make_model = [] {
    return torch::nn::Sequential(torch::nn::Linear(torch::nn::LinearOptions(4, 8).bias(false)),
                                 torch::nn::BatchNorm1d(8), torch::nn::Linear(8, 1));
  };
  const torch::Tensor batch = torch::randn({6, 4});
  const auto train = [&](torch::nn::Sequential& model, torch::optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    model->forward(batch).square().mean().backward();
    optimizer.step();
  };
  const TempDir temp;
  auto model = make_model(), other = make_model();
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(0.1).amsgrad(true)),
      other_optimizer(other->parameters());
  train(model, optimizer);
  torch::save(model, temp / "model.pt");
  torch::save(optimizer, temp / "optimizer.pt");
  CHECK(run_ckpt({"verify", temp / "model.pt"}).status == 0);
  const Outcome outcome = run_ckpt({"import", temp / "model.pt", temp / "run", "--step", "1", "--with",
                                    "optimizer=" + (temp / "optimizer.pt").native()});
  REQUIRE(outcome.err.empty());

  ckpt::Manager manager(temp / "run");
  manager.track("model", ckpt::state_of(*other));
  manager.track("optimizer", ckpt::state_of(other_optimizer));
  CHECK(manager.resume().step == 1);
  train(model, optimizer);
  train(other, other_optimizer);
  for (const auto& parameter : model->named_parameters())
    CHECK(same_bits(parameter.value(), other->named_parameters()[parameter.key()]));
  CHECK(same_bits(model->buffers()[0], other->buffers()[0]));
}
