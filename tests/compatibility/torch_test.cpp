// Every function of release 0.1.0's LibTorch adapter.
#include "adapter/support.hpp"

namespace released_adapter {
namespace {

// One object for each overload of state_of.
struct Tracked {
  explicit Tracked(const fs::path& directory) : manager(directory) {
    manager.track("by_holder", ckpt::state_of(by_holder));
    manager.track("by_reference", ckpt::state_of(by_reference));
    manager.track("by_pointer", ckpt::state_of(std::shared_ptr<torch::nn::Module>(by_pointer.ptr())));
    manager.track("by_position", ckpt::state_of(by_position));
    manager.track("by_name", ckpt::state_of(by_name, by_reference));
    manager.track("scheduler", ckpt::state_of(scheduler));
    manager.track("plateau", ckpt::state_of(plateau));
    manager.track("tensor", ckpt::state_of(tensor));
    manager.track("generator", ckpt::state_of(generator));
  }

  // Each scheduler lowers its rate in the second step, so it needs its state from the first.
  void step() {
    by_position.zero_grad();
    by_name.zero_grad();
    by_reference.forward(by_holder(torch::randn({3, 2}))).square().mean().backward();
    by_position.step();
    by_name.step();
    scheduler.step();
    plateau.step(1);
    tensor += torch::rand({2}, generator);
  }

  std::vector<double> rates() {
    return {by_position.param_groups()[0].options().get_lr(), by_name.param_groups()[0].options().get_lr()};
  }

  torch::nn::Linear by_holder{2, 2};
  torch::nn::LinearImpl by_reference{2, 2};
  torch::nn::Linear by_pointer{2, 2};
  torch::optim::SGD by_position{by_holder->parameters(), torch::optim::SGDOptions(0.5).momentum(0.5)};
  torch::optim::AdamW by_name{by_reference.parameters(), 0.5};
  torch::optim::StepLR scheduler{by_position, 1};
  torch::optim::ReduceLROnPlateauScheduler plateau{by_name, torch::optim::ReduceLROnPlateauScheduler::min,
                                                   0.5F, 0};
  torch::Tensor tensor = torch::zeros(2);
  at::Generator generator = at::detail::createCPUGenerator(1);
  ckpt::Manager manager;
};

TEST_CASE("0.1.0: every kind of LibTorch object is tracked and restored") {
  const TempDir temp;
  Tracked saved(temp.path);
  saved.step();
  saved.manager.close({.step = 1});
  saved.step();
  Tracked restored(temp.path);
  CHECK(restored.manager.resume().step == 1);

  const ckpt::Checkpoint checkpoint = ckpt::Store(temp.path).open();
  const torch::Tensor read = torch::empty(2);
  checkpoint.read_into(checkpoint.state().at("tensor").as<ckpt::SavedTensor>(), ckpt::view_of(read));
  CHECK(same_bits(read, restored.tensor));

  restored.step();
  CHECK(same_state(*restored.by_holder, *saved.by_holder));
  CHECK(same_state(restored.by_reference, saved.by_reference));
  CHECK(same_state(*restored.by_pointer, *saved.by_pointer));
  CHECK(same_bits(restored.tensor, saved.tensor));
  CHECK(restored.rates() == saved.rates());
  CHECK(std::ranges::max(saved.rates()) < 0.5);
}

// Release 0.1.0 wrote this run as the test above does, after manual_seed(0). Never write it again.
TEST_CASE("0.1.0: a stored LibTorch run goes on as an unbroken one") {
  const TempDir temp;
  torch::manual_seed(0);
  Tracked unbroken(temp / "unbroken");
  unbroken.step();
  unbroken.step();

  copy_tree(TEST_SOURCE_DIR "/compatibility/runs/libtorch", temp / "stored");
  Tracked resumed(temp / "stored");
  CHECK(resumed.manager.resume().step == 1);
  resumed.step();
  // Another CPU may round differently.
  CHECK(resumed.by_holder->weight.allclose(unbroken.by_holder->weight, 1e-4, 1e-4));
  CHECK(resumed.by_reference.weight.allclose(unbroken.by_reference.weight, 1e-4, 1e-4));
  CHECK(same_bits(resumed.tensor, unbroken.tensor));
  CHECK(resumed.rates() == unbroken.rates());
}

// A run that is resumed within an epoch relies on the order that it began with.
TEST_CASE("0.1.0: ShuffleSampler gives the same order") {
  const ckpt::Progress at{.epoch = 2};
  ckpt::ShuffleSampler unseeded(10, at);
  unseeded.reset();
  CHECK(unseeded.next(10).value() == ckpt::ShuffleSampler(10, at, 0).next(10).value());
  CHECK_FALSE(unseeded.next(10).has_value());

  ckpt::ShuffleSampler seeded(4, at, 3);
  torch::data::samplers::Sampler<>& sampler = seeded;
  torch::serialize::OutputArchive output;
  torch::serialize::InputArchive input;
  sampler.save(output);
  sampler.load(input);
  sampler.reset(10);
  CHECK(sampler.next(10).value() == std::vector<std::size_t>{7, 4, 0, 5, 3, 6, 2, 1, 9, 8});
}

}  // namespace
}  // namespace released_adapter
