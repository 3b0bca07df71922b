#include "health/signal_watch.hpp"
#include "support/memory_cgroup.hpp"
#include "support/process.hpp"
#include "support/simulated_memory.hpp"
#include "support/simulated_store.hpp"

namespace {

volatile std::sig_atomic_t earlier_handler_calls = 0;

}  // namespace

TEST_CASE("a signal only sets a flag, and the next step boundary saves and stops") {
  const TempDir temp;
  const int signal = GENERATE(SIGTERM, SIGUSR1);
  const auto earlier = [](int) { earlier_handler_calls = earlier_handler_calls + 1; };
  const auto original = std::signal(signal, earlier);
  earlier_handler_calls = 0;
  {
    ToyTrainer trainer(temp.path, {.every = 100});
    trainer.train_to(3);
    raise(signal);
    CHECK(earlier_handler_calls == 1);
    CHECK(live_steps(temp.path).empty());
    const Advice advice = trainer.train_to(4);
    CHECK((advice.stop && advice.saved));
    CHECK(emergency_steps(temp.path) == Steps{4});
    trainer.manager.close();
  }
  CHECK_FALSE(Store(temp.path).status().finished);
  CHECK(std::signal(signal, original) == +earlier);
  CHECK(resumed_step(temp.path) == 4);
}

TEST_CASE("preemption snapshots rotate, and do not flush the history") {
  const TempDir temp;
  ToyTrainer trainer(temp.path,
                     {.every = 10, .retention = {.keep_last = 2}, .health = {.signals = {SIGUSR2}}});
  trainer.train_to(20);
  for (std::int64_t step = 21; step <= 26; ++step) {
    raise(SIGUSR2);
    CHECK(trainer.train_to(step).stop);
  }
  CHECK(live_steps(temp.path) == Steps{10, 20, 25, 26});
}

TEST_CASE("a forked worker can still be terminated") {
  const auto original = std::signal(SIGTERM, SIG_DFL);
  {
    const SignalWatch watch({SIGTERM});
    CHECK(wait_for(start_child([] { return raise(SIGTERM); })) == 128 + SIGTERM);
  }
  std::signal(SIGTERM, original);
}

TEST_CASE("host memory over the threshold forces a durable snapshot") {
  const TempDir temp;
  const auto set_available = [&](int percent) {
    write_text(temp / "proc/meminfo",
               "MemTotal: 100000000 kB\nMemAvailable: " + std::to_string(percent * 1'000'000) + " kB\n");
  };
  set_available(50);
  ToyTrainer trainer(Context{temp / "run"},
                     {.every = 100, .health = {.memory_interval_seconds = 0}, .micro_batch_size = 32}, 100,
                     {.root = temp.path});
  CHECK_FALSE(trainer.train_to(10).saved);
  set_available(8);
  CHECK(trainer.train_to(11).saved);
  CHECK(emergency_steps(temp / "run") == Steps{11});
  CHECK(trainer.train_to(99).micro_batch_size == 32);
  CHECK(emergency_steps(temp / "run") == Steps{11});
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("host memory is at 92.0%"));
}

TEST_CASE("steps that fill the host's memory halve the micro-batch, which is resumed unless it was changed") {
  const TempDir temp;
  simulated_memory::Kernel kernel(temp.path);
  {
    std::atomic<double> seconds = 0;
    ToyTrainer trainer(Context{temp / "run"}, {.micro_batch_size = 32}, 100,
                       {.seconds = [&] { return seconds += 1; }, .root = temp.path});
    kernel.run_step({.working = 0.4});
    CHECK(trainer.train_to(10).micro_batch_size == 32);
    kernel.run_step({.working = 0.65});
    CHECK(trainer.train_to(11).micro_batch_size == 16);
  }
  const auto resumed_size = [&](std::int64_t asked) {
    ToyTrainer trainer(temp / "run", {.micro_batch_size = asked});
    trainer.resume();
    CHECK(trainer.at.samples == 44);
    return trainer.manager.micro_batch_size();
  };
  CHECK(resumed_size(32) == 16);
  CHECK(resumed_size(64) == 64);
}

TEST_CASE("half a step is never saved") {
  const TempDir temp;
  ToyTrainer trainer(temp.path);
  trainer.train_to(2);
  trainer.manager.run_micro_batches(trainer.at, 4, [](const MicroBatch&) { return 0.0; });
  trainer.weights[0] = -1;  // the optimizer got this far, and threw
  error_from(ErrorCode::invalid_state, [&] { trainer.manager.save(trainer.at); });
  error_from(ErrorCode::out_of_memory, [&] {
    trainer.manager.run_micro_batches(trainer.at, 4,
                                      [](const MicroBatch&) -> double { throw std::bad_alloc(); });
  });
  trainer.manager.close();
  CHECK(live_steps(temp.path).empty());
}

TEST_CASE("a state larger than free memory is saved and restored within a fixed buffer") {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  SKIP("a sanitizer's shadow memory does not fit the cgroup");
#endif
  const MemoryCgroup cgroup(400 + 64);
  const TempDir temp;
  const int status = wait_for(start_child([&] {
    cgroup.join();
    std::vector<float> weights = ToyTrainer::weights_at(1, 100 << 20);
    Manager manager(temp.path, {.log = [](LogLevel, std::string_view) {}});
    manager.track("transposed",
                  state_of(TensorView{.data = weights.data(), .shape = {64, 100 << 14}, .strides = {1, 64}}));
    manager.save({.step = 1});
    const float last = std::exchange(weights.back(), 0);
    return manager.resume().step == 1 && weights.back() == last ? 0 : 1;
  }));
  CHECK(status == 0);
}

TEST_CASE("an emergency snapshot that fails is tried again, and the batch size is known from the samples") {
  const auto card = std::make_shared<simulated_memory::Card>();
  SimulatedFileSystem disk;
  int failures = 2;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "create" && operation.path.extension() == ".data" && failures-- > 0)
      throw SystemError(EIO, "create", operation.path);
  };
  ToyTrainer trainer(context_on(disk), {});
  card->track_in(trainer.manager, card);
  trainer.resume();
  card->run_step({.working = 0.65});
  for (const int step : {1, 2}) error_from(ErrorCode::io, [&] { trainer.train_to(step); });
  CHECK(trainer.train_to(50).micro_batch_size == 2);
  CHECK(steps_of(store_on(disk).list()) == Steps{3});
}
