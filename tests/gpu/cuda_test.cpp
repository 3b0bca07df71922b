#include <c10/core/impl/VirtualGuardImpl.h>

#include "adapter/accelerator.hpp"

torch::Device accelerator() {
  static const torch::Device device = torch::ones({1}, torch::kCUDA).device();
  return device;
}

TEST_CASE("NVML's readings are those of the card that LibTorch uses") {
  const torch::Tensor half = take_share(0.5);
  const ckpt::HealthReport report = ckpt::read_health();
  REQUIRE_FALSE(report.gpus.empty());
  const ckpt::GpuReading& gpu = report.gpus[0];
  CHECK_THAT(run_shell("nvidia-smi -L").out,
             ContainsSubstring(gpu.name.value_or("?") + " (UUID: " + gpu.uuid.value_or("?")));
  CHECK(gpu.memory_used >= half.nbytes());
  CHECK(gpu.memory_used < gpu.memory_total);
  CHECK((gpu.temperature > 5 && gpu.temperature < 110));
  CHECK((gpu.load && gpu.thermal_slowdown && gpu.processes));
  CHECK_THAT(run_shell("CUDA_VISIBLE_DEVICES=" + gpu.uuid.value_or("") + " ckpt health").out,
             ContainsSubstring("1 GPU: memory"));
}

TEST_CASE("the guard sees the real card's temperature") {
  DeviceTrainer trainer({.health = {.max_temperature = 1}});
  trainer.step(0.1);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("training pauses after each step"));
}

TEST_CASE("a snapshot comes after the trainer's queued work, on any stream") {
  const TempDir temp;
  torch::Tensor counter = torch::zeros({1 << 22}, accelerator());
  const torch::Tensor matrix = torch::randn({8192, 8192}, accelerator());
  ckpt::Manager manager(temp.path, {.async = GENERATE(true, false)});
  manager.track("counter", ckpt::state_of(counter));
  manager.save({});
  manager.wait();
  {
    const c10::StreamGuard side(
        c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(accelerator()));
    for (int round = 0; round < 20; ++round) {
      matrix.mm(matrix);
      counter += 1;
    }
  }
  manager.save({.step = 1});
  counter.zero_();
  manager.resume();
  CHECK((counter == 20).all().item<bool>());
}

TEST_CASE("the example resumes bit for bit on the GPU after SIGKILL, and moves to the CPU") {
  const TempDir temp;
  const std::string flags =
      "--device cuda --data " + shell_word(fs::canonical("/proc/self/exe")) + " --every 20 --steps ";
  const auto unbroken = losses_in(run_shell(train_lm(temp / "unbroken", flags + "400")).out);
  REQUIRE(unbroken.size() == 400);
  const Outcome killed = run_shell(
      "cd " + shell_word(temp.path) + "; " + train_lm("run", flags + "400") +
      " >log & until grep -qs '^step 70 ' log || ! kill -0 $!; do sleep 0.01; done; kill -KILL $!; wait $!");
  REQUIRE(killed.status == 137);
  const auto resumed = losses_in(run_shell(train_lm(temp / "run", flags + "400")).out);
  CHECK((resumed.size() > 1 && resumed.size() < 400));
  CHECK(std::ranges::includes(unbroken, resumed));
  CHECK(stored_state(temp / "run") == stored_state(temp / "unbroken"));

  const Outcome on_cpu = run_shell(train_lm(temp / "run", flags + "402 --device cpu"));
  CHECK(losses_in(on_cpu.out).size() == 2);
  CHECK_THAT(on_cpu.err, ContainsSubstring("saved for other devices"));
}

TEST_CASE("the example, leaking on the GPU, dies with a recent emergency checkpoint") {
  const TempDir temp;
  at::getDeviceAllocator(at::kCUDA)->emptyCache();
  const std::string leak = GENERATE("100", "700", "5000");
  const std::string flags =
      "--device cuda --data " + shell_word(fs::canonical("/proc/self/exe")) + " --every 10000 --steps ";
  const Outcome died = run_shell(train_lm(temp.path, flags + "10000 --leak-mib " + leak));
  CAPTURE(leak, died.err);
  CHECK_THAT(died.err, ContainsSubstring("out of memory"));
  const std::int64_t last = losses_in(died.out).rbegin()->first;
  const Steps snapshots = emergency_steps(temp.path);
  REQUIRE_FALSE(snapshots.empty());
  std::printf("leaking %s MiB per step: last step %ld, %zu snapshots, the last at %ld\n", leak.c_str(), last,
              snapshots.size(), snapshots.back());
  CHECK(last - snapshots.back() <= 10);
  CHECK(losses_in(run_shell(train_lm(temp.path, flags + std::to_string(last + 1))).out).begin()->first ==
        snapshots.back() + 1);
}

TEST_CASE("the example survives a batch that does not fit the GPU") {
  const TempDir temp;
  at::getDeviceAllocator(at::kCUDA)->emptyCache();
  const torch::Tensor ballast = take_share(0.9);
  write_text(temp / "text", std::string(20 << 20, 'a'));
  const Outcome outcome = run_shell(train_lm(
      temp / "run", "--device cuda --steps 2 --batch-size 100000 --data " + shell_word(temp / "text")));
  CAPTURE(outcome.err);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.err, ContainsSubstring("micro-batches go from 100000 to 50000: out of memory"));
  CHECK(ckpt::Store(temp / "run").find("2").metadata.value_or(ckpt::Metadata{}).at.samples == 200'000);
}
