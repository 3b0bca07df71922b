#include "support/rank_trainer.hpp"

namespace {

// Copies well, and fails in the one other function that is named.
class FlakyDevice final : public Device {
 public:
  explicit FlakyDevice(std::string broken) : broken_(std::move(broken)) {}

  std::string name() const override { return "flaky"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void synchronize() override {}
  std::optional<int> cuda_index() const override {
    call("cuda_index");
    return std::nullopt;
  }
  std::optional<DeviceMemory> memory() override {
    call("memory");
    return DeviceMemory{10, 100, percent, 0};
  }
  void empty_cache() override { call("empty_cache"); }

  std::uint64_t percent = 20;
  float number = 0;

 private:
  void call(const std::string& function) const {
    if (function == broken_) throw std::runtime_error(function + " is broken");
  }

  std::string broken_;
};

bool holds_once(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos && text.find(part) == text.rfind(part);
}

}  // namespace

TEST_CASE("a metric callback that throws costs only its values, on any rank") {
  const int size = GENERATE(1, 2);
  const TempDir temp;
  MemoryJob job;
  run_ranks(job, size, [&](const RankPtr& ranks) {
    ToyTrainer trainer(temp.path, RankTrainer::with(ranks, {.every = 2}));
    for (trainer.resume(); trainer.at.step < 7;) {
      trainer.take_step();
      trainer.manager.after_step(
          trainer.at, {.loss = 2, .complete = [](StepInfo&) { throw std::runtime_error("no such tensor"); }});
      if (trainer.at.step == 3) trainer.manager.save(trainer.at);
      if (trainer.at.step == 5) trainer.manager.record(trainer.at, {{"score", 1}});
    }
    trainer.manager.close();
    expect(
        holds_once(trainer.warnings.text(), "metrics could not be read, and are left out: no such tensor"));
  });
  CHECK(live_steps(temp.path) == Steps{2, 3, 4, 5, 6, 7});
  CHECK(Store(temp.path).find("6").metadata->loss == 2);
}

TEST_CASE("a probe that throws stops neither a scheduled save nor a preemption") {
  const std::string broken = GENERATE("memory", "cuda_index", "empty_cache");
  CAPTURE(broken);
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 2, .health = {.memory_interval_seconds = 0, .signals = {SIGUSR2}}});
  const auto device = std::make_shared<FlakyDevice>(broken);
  trainer.manager.track("flaky", state_of(TensorView{.data = &device->number, .device = device}));
  trainer.resume();
  trainer.train_to(4);
  device->percent = 95;
  raise(SIGUSR2);
  CHECK(trainer.train_to(5).stop);
  CHECK(live_steps(temp.path) == Steps{2, 4, 5});
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring(broken + " is broken"));
}

TEST_CASE("a state that can't be watched is copied at once") {
  struct Unwatchable final : Stateful {
    Value capture() override { return 1; }
    void check(const Value& /*saved*/, Check& /*check*/) override {}
    void restore(const Value& /*saved*/, Loader& /*loader*/) override {}
    std::function<std::optional<std::string>()> watch() override { throw std::runtime_error("no counter"); }
  };
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1, .overlap = true});
  trainer.manager.track("unwatchable", std::make_shared<Unwatchable>());
  trainer.train_to(2);
  trainer.manager.close();
  CHECK(live_steps(temp.path) == Steps{1, 2});
  CHECK(holds_once(trainer.warnings.text(), "does not overlap: no counter"));
}

TEST_CASE("neither an event log that can't be written nor a logger that throws stops a save") {
  const TempDir temp;
  fs::create_directory(temp / "events.jsonl");
  std::vector<float> weights(4);
  Manager manager(temp.path, {.every = 1,
                              .log = [](LogLevel, std::string_view) { throw std::runtime_error("full"); },
                              .readings_every = 1});
  manager.track("weights", state_of(view(weights)));
  for (Progress at = manager.resume(); at.step < 2;) {
    at.advance();
    manager.after_step(at, {.loss = 1});
  }
  manager.close();
  CHECK(live_steps(temp.path) == Steps{1, 2});
}
