#include <sys/mount.h>

#include <bit>
#include <thread>

#include "save/save_once.hpp"
#include "store/removal.hpp"
#include "support/process.hpp"
#include "support/simulated_store.hpp"

namespace {

constexpr int short_transfer = -1;

// A real small disk. Skips the test where none can be mounted.
class SmallDisk {
 public:
  explicit SmallDisk(const char* options) {
    if (mount("none", temp.path.c_str(), "tmpfs", 0, options) != 0) SKIP("this needs root, to mount a tmpfs");
  }
  SmallDisk(const SmallDisk&) = delete;
  SmallDisk& operator=(const SmallDisk&) = delete;
  ~SmallDisk() { umount2(temp.path.c_str(), MNT_DETACH); }

  void fill(std::size_t leave = 0) const {
    write_text(temp / "ballast", std::string(fs::space(temp.path).available - leave, 'x'));
  }

  TempDir temp;
};

void fill_with_noise(std::vector<float>& numbers, std::mt19937& random) {
  // One bit of the exponent stays clear, so that no number is NaN.
  for (float& number : numbers)
    number = std::bit_cast<float>(static_cast<std::uint32_t>(random()) & 0xBFFFFFFF);
}

// Repeats a short run once for each of its file operations, and makes that one fail with `error`.
void fail_each_operation_in_turn(int error) {
  const Options options = orderly({.every = 1, .retention = {.keep_last = 2}});
  SimulatedFileSystem start;
  ToyTrainer(context_on(start), options).train_to(2);
  std::mt19937 random(1);
  int failed_at = 0;
  for (bool injected = true; injected; ++failed_at) {
    const auto disk = start.after_power_cut(random, 1);
    int count = 0;
    std::string what;
    injected = false;
    disk->hook = [&](SimulatedFileSystem::Operation& operation) {
      if (count++ != failed_at) return;
      injected = true;
      what = operation.name + " " + operation.path.native();
      if (error != short_transfer) throw SystemError(error, operation.name, operation.path);
      operation.shorten = true;
    };
    int errors = 0;
    const auto with_retry = [&](const auto& action) {
      try {
        action();
      } catch (const Error& failure) {
        CAPTURE(what, failure.what());
        REQUIRE(++errors == 1);
        CHECK(failure.code() == (error == ENOSPC || error == EDQUOT ? ErrorCode::no_space : ErrorCode::io));
        action();
      }
    };
    std::optional<ToyTrainer> trainer;
    with_retry([&] { trainer.emplace(context_on(*disk), options); });
    with_retry([&] { trainer->resume(); });
    REQUIRE(trainer->at.step == 2);
    trainer->take_step();
    with_retry([&] { trainer->manager.save(trainer->at); });
    with_retry([&] { trainer->manager.record(trainer->at, {{"val", 1}}); });
    trainer->take_step();
    with_retry([&] { trainer->manager.close(trainer->at); });
    with_retry([&] { store_on(*disk).pin("4"); });
    with_retry([&] { store_on(*disk).rollback("3"); });
    with_retry([&] { store_on(*disk).prune({.overrides = {.keep_last = 1}}); });
    disk->hook = {};

    CAPTURE(error, failed_at, what);
    if (error == short_transfer ||
        (error == EINTR && (what.starts_with("read") || what.starts_with("write"))))
      REQUIRE(errors == 0);
    const auto image = disk->after_power_cut(random, 0);
    ToyTrainer restarted(context_on(*image), options);
    REQUIRE((restarted.resume() == 3 && restarted.is_intact()));
    REQUIRE(store_on(*image).find("3").metadata.value_or(Metadata{}).metrics == Metrics{{"val", 1}});
    REQUIRE(store_on(*image).find("step-00000004").pinned);
    for (const CheckpointInfo& info : store_on(*image).verify()) REQUIRE(info.status == Status::ok);
    REQUIRE_FALSE(has_litter(*image));
  }
  std::printf("error %d: %d operations failed in turn\n", error, failed_at - 1);
}

}  // namespace

TEST_CASE("any one operation can fail: nothing is lost, nothing is left, and a retry works", "[exhaustive]") {
  fail_each_operation_in_turn(EIO);
}

TEST_CASE("any one operation can also find the disk full, be interrupted, or move too few bytes",
          "[exhaustive][slow]") {
  fail_each_operation_in_turn(GENERATE(ENOSPC, EDQUOT, EINTR, short_transfer));
}

TEST_CASE("a failed background save is raised by the next save, wait or close") {
  SimulatedFileSystem disk;
  std::atomic<int> failures = 1;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "close" && operation.path.extension() == ".data" && failures-- > 0)
      throw SystemError(EIO, "close", operation.path);
  };
  ToyTrainer trainer(context_on(disk), {.every = 1});
  trainer.train_to(1);
  const std::vector<std::function<void()>> calls{
      [&] { trainer.train_to(2); }, [&] { trainer.manager.save(trainer.at); },
      [&] { trainer.manager.wait(); }, [&] { trainer.manager.close(); }};
  const std::size_t call = GENERATE(0, 1, 2, 3);
  CHECK_THAT(error_from(ErrorCode::io, calls[call]), ContainsSubstring("step 1 was not saved"));
  CHECK(steps_of(store_on(disk).list(true)) == (call == 2 ? Steps{} : Steps{trainer.at.step}));
  trainer.manager.close();
  CHECK(steps_of(store_on(disk).list(true)) == Steps{trainer.at.step});
}

TEST_CASE("a failed save prunes nothing, not even the checkpoint that was resumed from") {
  SimulatedFileSystem disk;
  const Options options = orderly({.every = 1, .retention = {.keep_last = 1}});
  ToyTrainer(context_on(disk), options).train_to(1);
  ToyTrainer trainer(context_on(disk), options);
  trainer.resume();
  bool renamed = false;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (std::exchange(renamed, operation.name == "renamed" && operation.path.filename() == "manifest.json"))
      throw SystemError(EIO, "sync", operation.path);
  };
  error_from(ErrorCode::io, [&] { trainer.train_to(2); });
  disk.hook = {};
  CHECK(steps_of(store_on(disk).list(true)) == Steps{1});
}

// The simulation has no hard links and no directory rename at all.
TEST_CASE("a store works without locks or directory fsync, and with a rename that reports failure") {
  SimulatedFileSystem disk;
  const auto [name, error] = GENERATE(std::pair("lock", ENOSYS), std::pair("lock", ENOLCK),
                                      std::pair("sync directory", EINVAL), std::pair("renamed", ENOENT));
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == name) throw SystemError(error, name, operation.path);
  };
  {
    ToyTrainer trainer(context_on(disk), {.every = 1, .retention = {.keep_last = 2}});
    trainer.train_to(5);
    error_from(ErrorCode::busy, [&] { ToyTrainer(context_on(disk), {}); });
  }
  store_on(disk).rollback("4");
  CHECK(ToyTrainer(context_on(disk), {}).resume() == 4);
  CHECK(steps_of(store_on(disk).list(true)) == Steps{4, 5});
}

TEST_CASE("a save outlives a removal that NFS has repeated, but not a pruner's claim") {
  SimulatedFileSystem disk;
  ToyTrainer trainer(context_on(disk), orderly({.every = 1}));
  bool is_repeat = false;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "remove" && is_marker(operation.path.filename().native()) &&
        !std::exchange(is_repeat, true))
      disk.remove_file(operation.path);
  };
  trainer.train_to(1);
  CHECK(is_repeat);
  disk.hook = {};

  const Context context{.directory = "/runs/other", .fs = &disk};
  StoreWriter writer(context, {});
  const Manifest manifest = writer.begin({.at = {.step = 1}});
  const Path folder = context.directory / manifest.identity.id;
  for (const std::string& name : disk.list(folder)) {
    if (is_marker(name)) disk.rename(folder / name, new_deletion_marker(folder));
  }
  error_from(ErrorCode::not_found, [&] { writer.commit(manifest); });
  CHECK_FALSE(disk.status(folder));
}

TEST_CASE("a failed save that could not be cleared away goes after the next save") {
  SimulatedFileSystem disk;
  ToyTrainer trainer(context_on(disk), orderly({.every = 1}));
  trainer.train_to(1);
  bool is_down = false;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    is_down |= operation.name == "close" && operation.path.extension() == ".data";
    if (is_down) throw SystemError(EIO, operation.name, operation.path);
  };
  error_from(ErrorCode::io, [&] { trainer.train_to(2); });
  disk.hook = {};
  REQUIRE(has_litter(disk));
  trainer.train_to(3);
  CHECK_FALSE(has_litter(disk));
}

TEST_CASE("a file system that can't rename files is refused when the store is opened") {
  SimulatedFileSystem disk;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "rename") throw SystemError(ENOSYS, "rename", operation.path);
  };
  CHECK_THAT(error_from(ErrorCode::unsupported, [&] { ToyTrainer(context_on(disk), {}); }),
             ContainsSubstring("can rename files"));
}

TEST_CASE("where locks do not reach across hosts, the older trainer stops committing") {
  SimulatedFileSystem disk;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    if (operation.name == "lock") throw SystemError(ENOSYS, "lock", operation.path);
  };
  ToyTrainer first(context_on(disk), orderly({.every = 1}));
  first.train_to(2);
  Context elsewhere = context_on(disk);
  elsewhere.host = {"node7", "another boot"};
  const bool is_rollback = GENERATE(true, false);
  if (is_rollback) {
    Access::make<Store>(elsewhere).rollback("1");
  } else {
    const ToyTrainer newer(elsewhere, {});
  }
  CHECK_THAT(error_from(ErrorCode::busy, [&] { first.train_to(3); }),
             ContainsSubstring(is_rollback ? "rolled back" : "node7"));
  CHECK(steps_of(store_on(disk).list(true)) == Steps{1, 2});
}

TEST_CASE("too little disk is announced ahead of time, after pruning what the policy allows") {
  SimulatedFileSystem disk;
  std::atomic<bool> is_full = false;
  disk.hook = [&](SimulatedFileSystem::Operation&) { disk.free = is_full ? 100 : 1 << 30; };
  ToyTrainer trainer(context_on(disk),
                     {.every = 1, .health = {.probe_interval_seconds = 0.01}, .async = false});
  trainer.train_to(3);
  store_on(disk).set_policy({.keep_last = 2});
  is_full = true;
  for (int waited = 0; waited < 30'000 && trainer.warnings.text().empty(); ++waited)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("the next checkpoint needs about"));
  CHECK(steps_of(store_on(disk).list()) == Steps{2, 3});
}

TEST_CASE("the I/O of a save does not grow with the number kept, and a listing reads no tensor data") {
  SimulatedFileSystem disk;
  ToyTrainer trainer(context_on(disk),
                     orderly({.every = 1, .retention = {.keep_last = 2, .major_every = 2}}));
  const auto operations_for_two_saves = [&] {
    int count = 0;
    disk.hook = [&](SimulatedFileSystem::Operation& operation) {
      ++count;
      CHECK_FALSE((operation.name == "list" && operation.path == "/runs/gpt"));
    };
    trainer.train_to(trainer.at.step + 2);
    disk.hook = {};
    return count;
  };
  trainer.train_to(10);
  const int with_few = operations_for_two_saves();
  trainer.train_to(400);
  CHECK(operations_for_two_saves() == with_few);

  std::atomic<int> other_reads = 0;
  disk.hook = [&](SimulatedFileSystem::Operation& operation) {
    other_reads += operation.name == "open" && operation.path.filename().native().starts_with("rank-");
  };
  CHECK(store_on(disk).list().size() == 202);
  store_on(disk).prune({.overrides = {.keep_last = 1, .keep_major = 1}, .dry_run = true});
  CHECK(other_reads == 0);
  disk.hook = {};
}

TEST_CASE("a really full disk gives an error, keeps older checkpoints, leaves no litter and works on retry") {
  const SmallDisk disk("size=8m");
  const fs::path run = disk.temp / "run";
  {
    ToyTrainer trainer(run, {.every = 1}, 200'000);
    trainer.train_to(3);
    trainer.manager.wait();
    disk.fill(GENERATE(0, 8192));
    trainer.train_to(4);
    CHECK_THAT(error_from(ErrorCode::no_space, [&] { trainer.manager.wait(); }),
               ContainsSubstring("No space left"));
    CHECK_THAT(trainer.warnings.text(), ContainsSubstring("the next checkpoint needs about"));
    CHECK(steps_of(Store(run).list(true)) == Steps{1, 2, 3});
  }
  ToyTrainer trainer(run, {.every = 1}, 200'000);
  CHECK(trainer.resume() == 3);
  CHECK(run_ckpt({"prune", run, "--keep-last", "1"}).status == 0);
  trainer.train_to(4);
  trainer.manager.close();
  CHECK(steps_of(Store(run).list(true)) == Steps{3, 4});
}

TEST_CASE("under a budget near the size of the disk, checkpoints may grow or stop compressing") {
  const SmallDisk disk("size=2400k");
  const bool has_grown = GENERATE(false, true);
  std::mt19937 random(1);
  for (std::int64_t step = 1; step <= 8; ++step) {
    std::vector<float> weights(step <= 5 ? 100'000 : 200'000);
    fill_with_noise(weights, random);
    if (!has_grown) weights.resize(200'000);
    save_once({disk.temp / "run", Log::silent()}, {.retention = {.max_bytes = 2'150'000}},
              {{"weights", view(weights)}}, {.at = {.step = step}});
  }
  CHECK(live_steps(disk.temp / "run") == Steps{7, 8});
}

TEST_CASE("under a budget near the size of the disk, a major has room although the minors share files") {
  const SmallDisk disk("size=14m");
  std::mt19937 random(1);
  std::vector<float> frozen(1'200'000), head(250'000);
  fill_with_noise(frozen, random);
  Warnings warnings;
  Manager manager(disk.temp / "run", orderly({.every = 1,
                                              .retention = {.major_every = 9, .max_bytes = 13 << 20},
                                              .log = warnings.logger()}));
  manager.track("model", state_of(Map{{"frozen", view(frozen)}, {"head", view(head)}}));
  for (Progress at = manager.resume(); at.step < 9;) {
    fill_with_noise(head, random);
    at.advance();
    manager.after_step(at);
  }
  CHECK(Store(disk.temp / "run").list().at(1).shared_bytes > 0);
  CHECK(Store(disk.temp / "run").find("latest").metadata->kind == Kind::major);
}

TEST_CASE("a read-only store can be read, verified and started from, and refuses changes") {
  const SmallDisk disk("size=8m");
  const fs::path run = disk.temp / "run";
  train(run, 3, {.every = 1});
  damage_data(run / "step-00000003");
  REQUIRE(mount("none", disk.temp.path.c_str(), "tmpfs", MS_REMOUNT | MS_RDONLY, nullptr) == 0);
  CHECK(run_ckpt({"list", run}).status == 0);
  CHECK(run_ckpt({"inspect", run, "2", "--stats"}).status == 0);
  CHECK(run_ckpt({"verify", run}).status == 3);
  CHECK(run_ckpt({"prune", run, "--keep-last", "2", "--dry-run"}).status == 0);
  for (const Outcome& outcome : {run_ckpt({"prune", run, "--keep-last", "2"}),
                                 run_ckpt({"rollback", run, "1"}), run_ckpt({"pin", run, "1"})}) {
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.err, ContainsSubstring("Read-only file system"));
  }
  CHECK_THAT(error_from(ErrorCode::io, [&] { ToyTrainer{run}; }), ContainsSubstring("Read-only file system"));
  const TempDir temp;
  ToyTrainer tuner(temp.path);
  tuner.resume({.init_from = run});
  CHECK(tuner.weights == ToyTrainer::weights_at(2));
}
