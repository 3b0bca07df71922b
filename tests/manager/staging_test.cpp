#include <cstring>
#include <thread>

#include "fs/kernel_files.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

namespace {

constexpr std::size_t mebibyte = 1 << 20;

// Counts the staging memory that is pinned for it, and the calls that come from another thread than its
// maker's.
struct PinningDevice final : Device {
  std::string name() const override { return "pinning"; }
  void note_call() { foreign_calls += std::this_thread::get_id() != thread ? 1 : 0; }
  void synchronize() override { note_call(); }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    note_call();
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    note_call();
    pinned += bytes > buffer_bytes ? bytes : 0;
    return can_pin ? std::shared_ptr<void>(std::malloc(bytes), std::free) : nullptr;
  }

  std::thread::id thread = std::this_thread::get_id();
  std::atomic<int> foreign_calls = 0;
  std::size_t pinned = 0;
  bool can_pin = false;
};

// A frozen tensor of 8 MiB, and one of 32 MiB whose values tell the step.
struct LargeState {
  LargeState(Manager& manager, bool is_on_device, Scope scope = Scope::replicated) {
    const auto steady = [&](std::vector<float>& numbers) {
      TensorView it = view(numbers);
      if (is_on_device) it.device = device;
      it.steady = true;
      return it;
    };
    manager.track("large", state_of(Map{{"frozen", steady(frozen)}, {"trained", steady(trained)}}), scope);
  }

  void fill(std::int64_t step) { std::ranges::fill(trained, static_cast<float>(step)); }
  bool holds(std::int64_t step) const {
    return std::ranges::count(trained, static_cast<float>(step)) == std::ssize(trained) && frozen.back() == 7;
  }

  std::shared_ptr<PinningDevice> device = std::make_shared<PinningDevice>();
  std::vector<float> frozen = std::vector<float>(2 * mebibyte, 7);
  std::vector<float> trained = std::vector<float>(8 * mebibyte);
};

// Returns the bytes of this process's memory that the kernel may take back.
std::size_t bytes_on_loan() {
  const std::string text = read_kernel_file("/proc/self/smaps_rollup");
  return std::stoull(text.substr(text.find("LazyFree:") + 9)) << 10;
}

}  // namespace

TEST_CASE(
    "a state that is too large to stage is staged in part, and may change as soon as the call returns") {
  const bool is_on_device = GENERATE(false, true);
  const TempDir temp;
  {
    ToyTrainer trainer(temp.path, {.every = 1, .overlap = true, .max_staging_bytes = 20 * mebibyte});
    LargeState large(trainer.manager, is_on_device);
    for (std::int64_t step = 1; step <= 3; ++step) {
      trainer.manager.before_update();
      large.fill(step);
      trainer.train_to(step);
      large.fill(-1);
    }
    trainer.manager.wait();
    CHECK(large.device->foreign_calls == 0);
  }
  for (const std::int64_t step : {3, 2, 1}) {
    Store(temp.path).rollback(std::to_string(step));
    ToyTrainer trainer(temp.path);
    LargeState large(trainer.manager, is_on_device);
    large.frozen.back() = 0;
    CHECK((trainer.resume() == step && trainer.is_intact() && large.holds(step)));
  }
}

TEST_CASE("a partly staged save that fails lets the trainer go, and is reported by the next wait") {
  const std::string failing = GENERATE("", "create", "write");
  SimulatedFileSystem disk;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.path.extension() == ".data" && operation.name == failing)
      throw SystemError(EIO, "write", operation.path);
  };
  ToyTrainer trainer(context_on(disk), {.max_staging_bytes = 20 * mebibyte});
  const LargeState large(trainer.manager, true);
  trainer.manager.save({.step = 1});
  if (failing.empty()) {
    trainer.manager.wait();
  } else {
    error_from(ErrorCode::io, [&] { trainer.manager.wait(); });
  }
  CHECK(store_on(disk).list().size() == (failing.empty() ? 1 : 0));
}

TEST_CASE("the ranks of one host share the room for staging") {
  const TempDir temp;
  // Staging may fill this host to 80%, which leaves 100 MiB.
  write_text(temp / "proc/meminfo", "MemTotal: 1024000 kB\nMemAvailable: 307200 kB\n");
  MemoryJob job;
  std::atomic<std::size_t> staged = 0;
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    ToyTrainer trainer(Context{temp / "run"}, RankTrainer::with(ranks, {.every = 1}), 100,
                       {.root = temp.path});
    LargeState large(trainer.manager, true, Scope::per_rank);
    trainer.resume();
    large.fill(ranks->rank());
    trainer.train_to(1);
    staged += large.device->pinned;
    large.fill(-1);
    expect(trainer.resume() == 1 && large.holds(ranks->rank()));
  });
  CHECK(staged == 96 * mebibyte);
}

TEST_CASE(
    "the memory for a run's first save is borrowed in the background, also after a resume, until that save") {
  const bool is_on_device = GENERATE(false, true);
  const TempDir temp;
  for (const std::int64_t step : {1, 2}) {
    ToyTrainer trainer(temp.path, {.every = 1});
    LargeState large(trainer.manager, is_on_device);
    trainer.resume();
    for (int tries = 0; tries < 60'000 && bytes_on_loan() < 36 * mebibyte; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    CHECK(bytes_on_loan() >= 36 * mebibyte);
    large.fill(step);
    trainer.train_to(step);
    CHECK(bytes_on_loan() < 4 * mebibyte);
    large.fill(-1);
    CHECK((trainer.resume() == step && large.holds(step)));
  }
}

TEST_CASE(
    "pinned memory for the first save is taken a share in each step before it, on the training thread") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 100});
  const auto device = std::make_shared<PinningDevice>();
  device->can_pin = true;
  // These zeros take no memory, because they are never read.
  const std::shared_ptr<void> zeros(std::calloc(190, mebibyte), std::free);
  trainer.manager.track("large", state_of(TensorView{zeros.get(), DType::uint8, {190 << 20}, {}, device}));
  std::vector<std::size_t> pinned;
  for (trainer.resume(); trainer.at.step < 4; trainer.train_to(trainer.at.step + 1))
    pinned.push_back(device->pinned / mebibyte);
  CHECK(pinned == std::vector<std::size_t>{64, 128, 192, 192});
  CHECK(device->foreign_calls == 0);
}

TEST_CASE("no memory is prepared that a save would not use, or that the host can hardly spare") {
  const std::string reason = GENERATE("", "async", "limit", "host");
  const TempDir temp;
  write_text(temp / "proc/meminfo",
             fmt::format("MemTotal: 1024000 kB\nMemAvailable: {} kB\n", reason == "host" ? 307200 : 1000000));
  ToyTrainer trainer(Context{temp / "run"},
                     {.every = 9,
                      .async = reason != "async",
                      .max_staging_bytes = (reason == "limit" ? 20 : 100) * mebibyte},
                     100, {.root = temp.path});
  const LargeState large(trainer.manager, true);
  trainer.resume();
  trainer.train_to(3);
  CHECK(large.device->pinned == (reason.empty() ? 64 * mebibyte : 0));
}

TEST_CASE("a state that can't be captured at any time is captured only for a save") {
  struct Touchy final : Stateful {
    Value capture() override { return ++captures; }
    Devices devices() override { return {}; }
    void check(const Value& /*saved*/, Check& /*check*/) override {}
    void restore(const Value& /*saved*/, Loader& /*loader*/) override {}
    int captures = 0;
  };
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 9});
  const auto touchy = std::make_shared<Touchy>();
  trainer.manager.track("touchy", touchy);
  trainer.resume();
  trainer.train_to(8);
  CHECK(touchy->captures == 0);
}
