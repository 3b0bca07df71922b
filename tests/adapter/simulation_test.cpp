#include <thread>

#include "adapter/accelerator.hpp"
#include "adapter/simulated_accelerator.hpp"
// After LibTorch's headers.
#include "support/stand_in_gpus.hpp"
#include "support/toy_trainer.hpp"

TEST_CASE("memory that another process takes counts against us") {
  const StandInGpus gpus(1);
  DeviceTrainer trainer;
  CHECK_FALSE(trainer.step(0.5).saved);
  simulation = {.others_bytes = 240 << 20};
  CHECK(trainer.step(0.5).saved);
  CHECK(simulation.pinned_requests > 0);
  simulation = {};
}

TEST_CASE("allocator retries in two steps in a row force a snapshot") {
  const StandInGpus gpus(1);
  DeviceTrainer trainer;
  trainer.step(0.5);
  simulation = {.retries = true};
  for (int step = 0; step < 50; ++step) trainer.step(0.5);
  simulation = {};
  CHECK(emergency_steps(trainer.temp.path) == Steps{3});
}

TEST_CASE("failing queries fall back on NVML, for the right card, and then on unknown") {
  take_share(0);
  StandInGpus gpus(2);
  setenv("CUDA_VISIBLE_DEVICES", GENERATE("1", "1,0", "GPU-bbbbbbbb"), 1);
  simulation = {.memory_info_fails = true};
  gpus.set(0, "memory", {511 << 20, 512 << 20});
  gpus.set(1, "memory", {256 << 20, 512 << 20});
  DeviceTrainer trainer;
  CHECK_FALSE(trainer.step(0.5).saved);
  gpus.set(1, "memory", {600 << 20, 512 << 20});
  CHECK(trainer.step(0.5).saved);
  gpus.set(1, "memory", nullptr);
  CHECK_FALSE(trainer.step(0.5).saved);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("memory is unknown"));
  simulation = {};
}

TEST_CASE("a hot card pauses training until it has cooled") {
  StandInGpus gpus(1);
  const TempDir temp;
  Bag model({torch::ones({4}).to(accelerator())});
  double pause = 0;
  ToyTrainer trainer(
      Context{temp.path}, {.health = {.probe_interval_seconds = 0.02, .max_pause_seconds = 0.5}}, 100,
      {.sleep = [&](double seconds) { pause = seconds; }, .root = ToyTrainer::quiet_machine()});
  trainer.manager.track("on_device", state_of(model));
  const auto train_until_pause_is = [&](double wanted) {
    for (int step = 0; step < 30'000; ++step, std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      pause = 0;
      trainer.train_to(trainer.at.step + 1);
      if (pause == wanted) return true;
    }
    return false;
  };
  CHECK(train_until_pause_is(0));
  gpus.set(0, "temperature", 91);
  CHECK(train_until_pause_is(0.5));
  gpus.set(0, "temperature", 60);
  CHECK(train_until_pause_is(0));
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("GPU 0 is at 91 C"));
}

TEST_CASE("after a new ECC error, checkpoints are suspect and resume passes over them") {
  StandInGpus gpus(1);
  gpus.set(0, "ecc", 2);
  DeviceTrainer trainer({.every = 1, .retention = {.keep_last = 1}, .async = false});
  trainer.step(0.1);
  gpus.set(0, "ecc", 3);
  for (int step = 0; step < 3; ++step) trainer.step(0.1);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("uncorrected ECC errors (1 new)"));
  CHECK(live_steps(trainer.temp.path) == Steps{1, 4});
  CHECK(trainer.manager.resume().step == 1);
}
