#include "adapter/accelerator.hpp"

namespace {

// These make strided tensors on the device, and read them back, without any kernel.
torch::Tensor on_device_as(const torch::Tensor& view, const torch::Tensor& storage) {
  return storage.to(accelerator()).as_strided(view.sizes(), view.strides(), view.storage_offset());
}

torch::Tensor whole_storage(const torch::Tensor& tensor) {
  return tensor
      .as_strided({static_cast<std::int64_t>(tensor.storage().nbytes()) / tensor.element_size()}, {1}, 0)
      .cpu();
}

torch::Tensor on_host(const torch::Tensor& tensor) {
  return whole_storage(tensor).as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

Bag awkward_tensors() {
  std::vector<torch::Tensor> tensors;
  for (const torch::Tensor& view :
       {torch::randn({5000, 1100}), torch::randn({2100, 2300}).t(),
        torch::randn({300, 400}).slice(1, 5, 300, 3),
        torch::randn({8, 16, 3, 3}).contiguous(at::MemoryFormat::ChannelsLast), torch::randn({})}) {
    tensors.push_back(on_device_as(view, whole_storage(view)));
  }
  return Bag(tensors);
}

}  // namespace

TEST_CASE("on the device: a snapshot and a restore allocate nothing there, with it 99% full") {
  const bool async = GENERATE(true, false);
  DeviceTrainer trainer({.async = async});
  Bag tensors = awkward_tensors();
  trainer.manager.track("awkward", ckpt::state_of(tensors));
  std::vector<torch::Tensor> expected, ballast;
  for (const torch::Tensor& tensor : tensors.buffers()) expected.push_back(on_host(tensor));
  for (double share = 0.5; share > 0.0005;) {
    try {
      ballast.push_back(take_share(share));
    } catch (const c10::OutOfMemoryError&) {
      share /= 2;
    }
  }
  const std::int64_t allocations = accelerator_stats().allocation[0].allocated;
  trainer.manager.save(trainer.at);
  trainer.at.advance();
  CHECK(trainer.manager.after_step(trainer.at).saved);
  CHECK(emergency_steps(trainer.temp.path) == Steps{1});
  CHECK_THAT(trainer.warnings.text(),
             ContainsSubstring("memory is at 99.") || ContainsSubstring("memory is at 100."));

  for (const torch::Tensor& tensor : tensors.buffers()) {
    const torch::Tensor sevens = torch::full_like(whole_storage(tensor), 7);
    tensor.as_strided(sevens.sizes(), {1}, 0).copy_(sevens);
  }
  trainer.manager.resume();
  CHECK(accelerator_stats().allocation[0].allocated == allocations);
  for (std::size_t i = 0; i < expected.size(); ++i)
    CHECK(same_bits(on_host(tensors.buffers()[i]), expected[i]));
  CHECK((whole_storage(tensors.buffers()[2]) == 7).sum().item<std::int64_t>() ==
        300 * 400 - expected[2].numel());
  const ckpt::Store store(trainer.temp.path);
  CHECK(store.open("0").state().at("awkward") == store.open("1").state().at("awkward"));
}

TEST_CASE("on the device: optimizer state goes to its parameter's device") {
  const torch::Tensor on_cpu = torch::randn({50}).requires_grad_();
  torch::optim::Adam original({on_cpu});
  on_cpu.square().sum().backward();
  original.step();
  const torch::Tensor moved = on_cpu.detach().to(accelerator());
  torch::optim::Adam fresh({moved});
  save_and_restore(ckpt::state_of(original), ckpt::state_of(fresh));
  const auto moment = [](torch::optim::Adam& it) {
    return static_cast<torch::optim::AdamParamState&>(*it.state().begin()->second).exp_avg();
  };
  CHECK(moment(fresh).device() == accelerator());
  CHECK(same_bits(moment(fresh), moment(original)));
}

TEST_CASE("on the device: a healthy run with a full allocator cache fires nothing in 10,000 steps") {
  DeviceTrainer trainer({.micro_batch_size = 8});
  take_share(0.97);
  at::getDeviceAllocator(accelerator().type())->resetPeakStats(0);
  std::mt19937 random(1);
  int advised = 0;
  for (int step = 0; step < 10'000; ++step) {
    const ckpt::Advice advice = trainer.step(std::uniform_real_distribution(0.3, 0.8)(random));
    advised += advice.saved || advice.micro_batch_size != 8;
  }
  CHECK(advised == 0);
  CHECK_THAT(trainer.warnings.text(), !ContainsSubstring("memory"));
  const auto [free, total] = at::getDeviceAllocator(accelerator().type())->getMemoryInfo(0);
  CHECK(free < total / 10);
  CHECK(accelerator_stats().allocated_bytes[0].peak > static_cast<std::int64_t>(total / 4 * 3));
}

TEST_CASE("on the device: a spike within a step is seen, although memory is low between steps") {
  DeviceTrainer trainer({.micro_batch_size = 8});
  for (int step = 0; step < 20; ++step) trainer.step(0.3);
  const ckpt::Advice advice = trainer.step(0.93);
  CHECK((advice.saved && advice.micro_batch_size == 4));
  CHECK(accelerator_stats().reserved_bytes[0].current < 100 << 20);
  for (int step = 0; step < 200; ++step) trainer.step(0.93);
  CHECK(emergency_steps(trainer.temp.path) == Steps{21});
  CHECK(trainer.manager.micro_batch_size() == 4);
}

TEST_CASE("on the device: a slow leak is snapshotted shortly before it ends the run") {
  const double rate = GENERATE(0.0005, 0.004, 0.03);
  DeviceTrainer trainer;
  std::vector<torch::Tensor> leaked;
  try {
    for (;; leaked.push_back(take_share(rate))) trainer.step(0.2);
  } catch (const c10::OutOfMemoryError&) {
    const Steps snapshots = emergency_steps(trainer.temp.path);
    CAPTURE(rate, trainer.at.step, snapshots);
    REQUIRE_FALSE(snapshots.empty());
    CHECK(trainer.at.step - snapshots.back() <= 10);
    CHECK(snapshots.size() <= 20);
  }
}

TEST_CASE("on the device: an out-of-memory error halves the slice once for each failure") {
  DeviceTrainer trainer;
  for (int step = 0; step < 3; ++step) {
    std::int64_t trained = 0;
    trainer.manager.run_micro_batches(trainer.at, 32, [&](const ckpt::MicroBatch& part) {
      std::vector<torch::Tensor> activations;
      for (std::int64_t row = 0; row < part.size; ++row) activations.push_back(take_share(0.095));
      trained = part.begin + part.size;
      return 0.0;
    });
    CHECK(trained == 32);
    trainer.at.advance(32);
    CHECK(trainer.manager.after_step(trainer.at).micro_batch_size == 8);
  }
  CHECK(emergency_steps(trainer.temp.path).empty());
}
