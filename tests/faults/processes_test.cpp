#include <sys/mman.h>

#include <random>
#include <thread>

#include "support/process.hpp"
#include "support/toy_trainer.hpp"

namespace {

constexpr std::size_t soak_weights = 50'000;
constexpr std::int64_t soak_major_every = 25;

struct Shared {
  std::atomic<std::int64_t> acknowledged;
  std::atomic<std::int64_t> reads;
  std::atomic<std::int64_t> prunes;
};

void require_in_child(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

int train_forever(const fs::path& directory, Shared& shared) {
  ToyTrainer trainer(directory, {.every = 1, .retention = {.keep_last = 3, .major_every = soak_major_every}},
                     soak_weights);
  require_in_child(trainer.resume() >= shared.acknowledged && trainer.is_intact(),
                   "an acknowledged step was lost");
  while (true) {
    trainer.train_to(trainer.at.step + 1);
    trainer.manager.wait();
    shared.acknowledged = trainer.at.step;
  }
}

// Stricter than the trainer, so that there is always something to race for.
int prune_forever(const fs::path& directory, Shared& shared) {
  for (;; ++shared.prunes) {
    const PruneReport report = Store(directory).prune({.overrides = {.keep_last = 2}});
    require_in_child(report.errors.empty() && report.warnings.empty(), "a prune failed");
  }
}

int read_forever(const fs::path& directory, Shared& shared) {
  for (std::vector<float> weights(soak_weights);; ++shared.reads) {
    const std::int64_t acknowledged = shared.acknowledged;
    const Store store(directory);
    const auto infos = store.list();
    require_in_child(
        !infos.empty() && std::ranges::all_of(infos, [](const auto& it) { return it.status == Status::ok; }),
        "a listing was wrong");
    const Checkpoint latest = store.open();
    latest.read_into(latest.state().at("model").as<Map>().at("weights").as<SavedTensor>(), view(weights));
    require_in_child(latest.info().step >= acknowledged &&
                         weights == ToyTrainer::weights_at(latest.info().step, soak_weights),
                     "a read was wrong");
  }
}

// Ends the child however the test does.
struct Child {
  explicit Child(const std::function<int()>& action) : pid(start_child(action)) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill_it(); }

  int kill_it() {
    if (pid == 0) return 0;
    kill(pid, SIGKILL);
    return wait_for(std::exchange(pid, 0));
  }

  pid_t pid;
};

}  // namespace

TEST_CASE("soak: a trainer is killed again and again, beside two pruners and a reader") {
  const char* wanted = std::getenv("CKPT_SOAK_KILLS");
  const int kills = wanted ? std::stoi(wanted) : 20;
  const TempDir temp;
  Shared& shared = *new (
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared{};
  ToyTrainer(temp.path, {.every = 1, .retention = {.keep_last = 3, .major_every = soak_major_every}},
             soak_weights)
      .train_to(2);
  Child reader([&] { return read_forever(temp.path, shared); });
  Child steady_pruner([&] { return prune_forever(temp.path, shared); });
  std::mt19937 random(1);
  for (int round = 0; round < kills; ++round) {
    const std::int64_t before = shared.acknowledged;
    Child trainer([&] { return train_forever(temp.path, shared); });
    Child pruner([&] { return prune_forever(temp.path, shared); });
    // One round in four dies early, while it opens the store.
    for (int waited = 0; round % 4 != 0 && shared.acknowledged == before && waited < 20'000; ++waited)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (round % 4 == 0 ? 10'000 : 100'000)));
    REQUIRE(trainer.kill_it() == 128 + SIGKILL);
    REQUIRE(pruner.kill_it() == 128 + SIGKILL);
  }
  CHECK(reader.kill_it() == 128 + SIGKILL);
  CHECK(steady_pruner.kill_it() == 128 + SIGKILL);

  const std::int64_t last = ToyTrainer(temp.path, {}, soak_weights).resume();
  CHECK(last >= std::max<std::int64_t>(shared.acknowledged, kills / 2));
  const auto infos = Store(temp.path).verify();
  for (const CheckpointInfo& info : infos) CHECK(info.status == Status::ok);
  Steps must_stay{last - 1, last};
  for (std::int64_t step = soak_major_every; step < last - 1; step += soak_major_every)
    must_stay.insert(must_stay.end() - 2, step);
  CHECK(std::ranges::includes(steps_of(infos), must_stay));
  std::printf("%d kills, %ld saves, %ld prunes, %ld reads\n", kills, last, shared.prunes.load(),
              shared.reads.load());
}

TEST_CASE("a second trainer and a rollback are refused under a live trainer, naming it") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1, .async = false});
  trainer.train_to(2);
  const std::string holder = fmt::format("host {}, pid {}", Host::current().name, getpid());
  CHECK_THAT(error_from(ErrorCode::busy, [&] { Manager{temp.path}; }), ContainsSubstring(holder));
  for (const char* what : {"1", "--undo"}) {
    const Outcome outcome = run_ckpt({"rollback", temp.path, what});
    CHECK(outcome.status == 4);
    CHECK_THAT(outcome.err, ContainsSubstring(holder));
  }
  trainer.manager.close();
  CHECK(run_ckpt({"rollback", temp.path, "1"}).status == 0);
}

TEST_CASE("a forked loader worker does not keep a dead trainer's lock") {
  const TempDir temp;
  std::array<int, 2> worker_started{}, test_over{};
  REQUIRE((pipe(worker_started.data()) == 0 && pipe(test_over.data()) == 0));
  char byte = 0;
  Child trainer([&] {
    const Manager manager(temp.path, {.health = {.enabled = false}});
    close(test_over[1]);
    start_child(
        [&] { return static_cast<int>(write(worker_started[1], "!", 1) + read(test_over[0], &byte, 1)); });
    return pause();
  });
  REQUIRE(read(worker_started[0], &byte, 1) == 1);
  error_from(ErrorCode::busy, [&] { Manager{temp.path}; });
  trainer.kill_it();
  CHECK_NOTHROW(Manager(temp.path));
  close(test_over[1]);
}

TEST_CASE("a trainer whose lock can't be seen keeps others out of its run, but not out of a copy") {
  const TempDir temp;
  const fs::path run = temp / "run";
  train(run, 2, {.every = 1});
  std::array<int, 2> started{};
  REQUIRE(pipe(started.data()) == 0);
  Child trainer([&] {
    const Manager manager(run, {.health = {.enabled = false}});
    return write(started[1], "!", 1) == 1 ? pause() : 1;
  });
  char byte = 0;
  REQUIRE(read(started[0], &byte, 1) == 1);
  // A second mount has locks of its own, as a new file has.
  fs::remove(run / ".writer.lock");
  CHECK(run_ckpt({"rollback", run, "1", "--dry-run"}).status == 4);
  CHECK(run_ckpt({"repair", run}).status == 4);
  error_from(ErrorCode::busy, [&] { Manager{run}; });
  copy_tree(run, temp / "copy");
  CHECK(resumed_step(temp / "copy") == 2);

  // The dead trainer's pid stays in use until it is waited for.
  kill(trainer.pid, SIGKILL);
  siginfo_t info{};
  REQUIRE(waitid(P_PID, static_cast<id_t>(trainer.pid), &info, WEXITED | WNOWAIT) == 0);
  CHECK(resumed_step(run) == 2);
}
