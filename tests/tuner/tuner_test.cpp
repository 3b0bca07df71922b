#include <future>

#include "support/rank_trainer.hpp"
#include "tuner/size_search.hpp"

namespace {

// So that no test depends on how fast a step happens to be.
constexpr TuneOptions by_memory{.max_size = 1000, .steps = 1, .max_slowdown = 1};

class Meter final : public Device {
 public:
  std::string name() const override { return "meter"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void synchronize() override {}
  std::optional<DeviceMemory> memory() override { return DeviceMemory{0, 20, peak, 0}; }
  void reset_peak() override { peak = 0; }

  std::uint64_t peak = 0;
  float number = 0;
};

}  // namespace

TEST_CASE("the search doubles, bisects, and stops at a cap or at a drop in speed") {
  const auto search = [](std::int64_t cap, std::int64_t fits, std::int64_t fastest) {
    SizeSearch it(1, cap, 0.1);
    Steps tried;
    while (const auto size = it.next()) {
      tried.push_back(*size);
      it.observe(*size, *size > fits ? std::nullopt : std::optional<double>(*size <= fastest ? *size : 1));
    }
    tried.push_back(it.best().value_or(0));
    return tried;
  };
  CHECK(search(100, 11, 100) == Steps{1, 2, 4, 8, 16, 12, 10, 11, 11});
  CHECK(search(6, 100, 100) == Steps{1, 2, 4, 6, 6});
  CHECK(search(100, 100, 4) == Steps{1, 2, 4, 8, 4});
  CHECK(search(100, 0, 100) == Steps{1, 0});
  for (std::int64_t fits = 1; fits < 3000; fits += 7) {
    const Steps tried = search(4096, fits, 4096);
    CHECK((tried.back() <= fits && tried.back() >= fits - fits / 16 && tried.size() <= 18));
  }
}

TEST_CASE("tuning puts the state back, and a restart takes the stored size, before or after its resume") {
  const TempDir temp;
  for (const int start : {1, 2, 3}) {
    ToyTrainer trainer(temp.path);
    int calls = 0;
    const auto step = [&](std::int64_t size) {
      ++calls;
      trainer.weights[0] += 1;
      if (size > 11) throw std::bad_alloc();
    };
    if (start != 2) trainer.resume();
    CHECK(trainer.manager.tune_batch_size(step, by_memory) == 11);
    if (start == 2) trainer.resume();
    CHECK((calls > 0) == (start == 1));
    CHECK(trainer.is_intact());
    CHECK(trainer.train_to(start).micro_batch_size == 11);
    trainer.manager.close();
    CHECK(trainer.warnings.text().empty());
  }
  for (const auto& entry : fs::directory_iterator(temp.path)) CHECK(entry.path().extension() != ".tmp");
}

TEST_CASE("tuning leaves headroom under the health threshold") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.health = {.memory_threshold = 0.8}});
  const auto meter = std::make_shared<Meter>();
  trainer.manager.track("meter", state_of(TensorView{.data = &meter->number, .device = meter}));
  TuneOptions options = by_memory;
  options.headroom = 0.12;
  CHECK(trainer.manager.tune_batch_size(
            [&](std::int64_t size) { meter->peak = static_cast<std::uint64_t>(size); }, options) == 13);
  CHECK_FALSE(trainer.train_to(1).saved);
}

TEST_CASE("tuning that fails leaves the state as it was, and no bound") {
  const TempDir temp;
  ToyTrainer trainer(temp.path);
  const auto tune = [&](const std::function<void(std::int64_t)>& end,
                        const TuneOptions& options = by_memory) {
    return trainer.manager.tune_batch_size(
        [&](std::int64_t size) {
          trainer.weights[0] += 1;
          end(size);
        },
        options);
  };
  CHECK_THROWS_AS(tune([](std::int64_t size) { size == 8 ? throw std::logic_error("a bug") : void(); }),
                  std::logic_error);
  CHECK_THAT(
      error_from(ErrorCode::out_of_memory, [&] { tune([](std::int64_t) { throw std::bad_alloc(); }); }),
      ContainsSubstring("even a batch of 1 does not fit"));
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { tune({}, {.min_size = 9, .max_size = 8}); }),
             ContainsSubstring("max_size is 8"));
  CHECK(trainer.is_intact());
  CHECK(tune([](std::int64_t) {}) == 1000);
}

TEST_CASE("every rank gets the size that fits the one with the least memory") {
  const TempDir temp;
  MemoryJob job;
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    trainer.step_to(trainer.resume() + 1);
    const auto step = [&](std::int64_t size) {
      trainer.count = 0;
      trainer.buffer[0] = 0;
      if (size > (trainer.rank == 1 ? 21 : 50)) throw std::bad_alloc();
    };
    expect(trainer.manager.tune_batch_size(step, by_memory) == 21 && trainer.is_whole());
  });
}

TEST_CASE("out of memory within a collective ends the attempt, and the restart stays under that size") {
  const TempDir temp;
  MemoryJob job;
  const int culprit = GENERATE(0, 1);
  TuneOptions options = by_memory;
  options.timeout_seconds = 0.2;
  std::promise<void> died;
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    const ScopeExit at_end([&] {
      if (trainer.rank == culprit) died.set_value();
    });
    const auto step = [&](std::int64_t size) {
      if (size <= 11) return;
      if (trainer.rank == culprit) throw std::bad_alloc();
      died.get_future().wait();
      throw std::runtime_error("connection closed by peer");
    };
    trainer.manager.tune_batch_size(step, options);
  });
  CHECK_THAT(errors[static_cast<std::size_t>(culprit)],
             ContainsSubstring("out of memory at size 16 while other ranks"));
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    expect(trainer.manager.tune_batch_size([](std::int64_t size) { expect(size <= 11); }, options) == 8);
  });
}
