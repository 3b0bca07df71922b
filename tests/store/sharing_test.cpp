#include "support/memory_ranks.hpp"
#include "support/process.hpp"
#include "support/simulated_store.hpp"

namespace {

constexpr std::size_t base_size = 300'000;
constexpr const char* shared_name = "rank-00000-1.data";

// Fine-tunes as LoRA does: `base` is frozen, and the toy trainer's own weights are the adapter.
struct FrozenTrainer : ToyTrainer {
  explicit FrozenTrainer(Context context, Options options = {.every = 1}, std::size_t adapter_size = 100)
      : ToyTrainer(std::move(context), std::move(options), adapter_size) {
    manager.track("base", state_of(view(base)));
    resume();
  }

  void finish(std::int64_t step) {
    train_to(step);
    manager.close();
  }

  std::vector<float> base = weights_at(-1, base_size);
};

fs::path folder_of(const fs::path& directory, int step) {
  return directory / fmt::format("step-{:08}", step);
}

std::uint64_t bytes_on_disk(const fs::path& directory) {
  return std::stoull(run_shell("find " + shell_word(directory) +
                               "/step-* -type f -printf '%i %s\\n' | sort -u | awk '{s += $2} END {print s}'")
                         .out);
}

std::int64_t step_restored_by(Context context) {
  FrozenTrainer trainer(std::move(context), orderly());
  std::ranges::fill(trainer.base, 0);
  if (trainer.resume() > 0)
    CHECK((trainer.is_intact() && trainer.base == ToyTrainer::weights_at(-1, base_size)));
  return trainer.at.step;
}

}  // namespace

TEST_CASE("minors share what has not changed, also across a restart, and each folder stands alone") {
  const bool async = GENERATE(true, false);
  const TempDir temp;
  const Options options{.every = 1, .retention = {.major_every = 3}, .async = async};
  FrozenTrainer({temp / "run"}, options).finish(4);
  FrozenTrainer({temp / "run"}, options).finish(5);
  CHECK(fs::hard_link_count(folder_of(temp / "run", 5) / shared_name) == 4);
  CHECK(fs::hard_link_count(folder_of(temp / "run", 3) / "rank-00000.data") == 1);

  std::uint64_t listed = 0;
  for (const CheckpointInfo& info : Store(temp / "run").verify()) CHECK(info.status == Status::ok);
  for (const CheckpointInfo& info : Store(temp / "run").list()) {
    listed += info.bytes - info.shared_bytes;
    CHECK((info.bytes - info.shared_bytes < 4000) == (info.step != 1 && info.step != 3));
    CHECK(info.tensor_bytes == 4 * (base_size + 100));
  }
  CHECK(listed == bytes_on_disk(temp / "run"));
  CHECK_THAT(run_ckpt({"list", temp / "run"}).out, ContainsSubstring("on disk; shared files save"));
  copy_tree(folder_of(temp / "run", 5), folder_of(temp / "copy", 5));
  fs::remove_all(temp / "run");
  CHECK(step_restored_by({temp / "copy"}) == 5);
}

TEST_CASE("a file that is mostly stale is not linked; its unchanged tensors get one of their own") {
  const TempDir temp;
  FrozenTrainer({temp.path}, {.every = 1}, base_size).finish(3);
  CHECK(fs::hard_link_count(folder_of(temp.path, 1) / "rank-00000.data") == 1);
  CHECK(fs::equivalent(folder_of(temp.path, 2) / shared_name, folder_of(temp.path, 3) / shared_name));
}

TEST_CASE("sharing goes by content: one changed number is seen, and a later freeze is found") {
  const TempDir temp;
  FrozenTrainer trainer({temp.path});
  for (int step = 1; step <= 6; ++step) {
    if (step <= 3) trainer.base[base_size - 7] += 1;
    trainer.train_to(step);
  }
  trainer.manager.close();
  std::vector<bool> shares;
  for (const CheckpointInfo& info : Store(temp.path).list()) shares.push_back(info.shared_bytes > 0);
  CHECK(shares == std::vector{false, false, false, false, true, true});
  CHECK(FrozenTrainer({temp.path}).base == trainer.base);
}

TEST_CASE("prune and max_bytes count a shared file once") {
  const TempDir temp;
  FrozenTrainer({temp.path}, {.every = 1, .retention = {.major_every = 5}}).finish(5);
  const std::uint64_t all = bytes_on_disk(temp.path);
  CHECK(Store(temp.path).prune({.overrides = {.max_bytes = all}}).freed_bytes == 0);
  for (const Retention& policy :
       {Retention{.max_bytes = all - 1}, Retention{.keep_last = 2}, Retention{.keep_last = 1}}) {
    const std::uint64_t before = bytes_on_disk(temp.path);
    const std::uint64_t promised = Store(temp.path).prune({policy, true}).freed_bytes;
    CHECK(Store(temp.path).prune({policy}).freed_bytes == promised);
    CHECK(before - bytes_on_disk(temp.path) == promised);
    if (policy.max_bytes) CHECK(live_steps(temp.path) == Steps{2, 3, 4, 5});
  }
  FrozenTrainer({temp / "tight"}, {.every = 1, .retention = {.max_bytes = all * 3 / 4}}).finish(5);
  CHECK(live_steps(temp / "tight") == Steps{1, 2, 3, 4, 5});
}

TEST_CASE("verify names all that share a bad file, and no later save links to it") {
  const bool by_operator = GENERATE(true, false);
  const TempDir temp;
  FrozenTrainer trainer({temp.path}, {.every = 1, .retention = {.major_every = 3}});
  trainer.train_to(4);
  trainer.manager.wait();
  flip_bit(folder_of(temp.path, 2) / shared_name, 5000);
  if (by_operator) CHECK(steps_of(Store(temp.path).verify("2")) == Steps{2, 1, 4});
  trainer.finish(5);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("step-00000001 is damaged"));
  for (const CheckpointInfo& info : Store(temp.path).list(true))
    CHECK((info.status == Status::ok) == (info.step == 3 || info.step == 5));
  CHECK(step_restored_by({temp.path}) == 5);
}

TEST_CASE("a shared file is read back when it is first linked, and then at every sixteenth link") {
  SimulatedFileSystem disk;
  FrozenTrainer trainer(context_on(disk), orderly({.every = 1}));
  Steps checked;
  disk.hook = [&](const auto& it) {
    if (it.name == "read" && it.path.filename() == shared_name &&
        !std::ranges::count(checked, trainer.at.step))
      checked.push_back(trainer.at.step);
  };
  trainer.finish(35);
  disk.hook = nullptr;
  CHECK(checked == Steps{2, 18, 34});
}

TEST_CASE("rot in a shared file is found at once after verify has seen it, and else by the schedule") {
  const bool by_operator = GENERATE(true, false);
  const TempDir temp;
  FrozenTrainer trainer({temp.path}, {.every = 1, .async = false});
  trainer.train_to(3);
  const fs::path file = folder_of(temp.path, 3) / shared_name;
  const auto modified = fs::last_write_time(file);
  flip_bit(file, 5000);
  fs::last_write_time(file, modified);
  if (by_operator) Store(temp.path).verify("1");
  const int mended = by_operator ? 4 : 18;
  trainer.finish(mended);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("step-00000003 is damaged"));
  for (const CheckpointInfo& info : Store(temp.path).list(true))
    CHECK((info.status == Status::ok) == (info.step == mended));
  CHECK(step_restored_by({temp.path}) == mended);
}

TEST_CASE("without hard links, or with sharing off, everything is written again") {
  const bool is_off = GENERATE(true, false);
  SimulatedFileSystem disk;
  disk.hook = [&](const auto& it) {
    if (it.name == "link" && !is_off) throw SystemError(EPERM, "link to", it.path);
  };
  FrozenTrainer(context_on(disk), orderly({.every = 1, .share_unchanged = !is_off})).finish(3);
  for (const CheckpointInfo& info : store_on(disk).list()) CHECK(info.shared_bytes == 0);
  CHECK(step_restored_by(context_on(disk)) == 3);
}

TEST_CASE("a power cut while files are linked and pruned leaves the last finished checkpoint",
          "[exhaustive]") {
  SimulatedFileSystem disk;
  std::mt19937 random(1);
  std::int64_t finished = 0;
  disk.hook = [&](const auto& it) {
    if (!it.changes || finished == 0) return;
    for (const double survival : {0.0, 0.5})
      CHECK(step_restored_by(context_on(*disk.after_power_cut(random, survival))) >= finished);
  };
  FrozenTrainer trainer(context_on(disk), orderly({.every = 1, .retention = {.keep_last = 1}}));
  for (; finished < 3; ++finished) trainer.train_to(finished + 1);
  disk.hook = nullptr;
  CHECK(disk.status(folder_of("/runs/gpt", 3) / shared_name));
}

TEST_CASE("each rank shares its own unchanged files, also with overlap") {
  const TempDir temp;
  const auto errors = MemoryJob().run(2, [&](const auto& ranks) {
    std::vector<float> base = ToyTrainer::weights_at(-1 - ranks->rank(), base_size);
    ToyTrainer trainer(temp.path, {.every = 1, .overlap = true, .ranks = ranks});
    trainer.manager.track("base", state_of(view(base)), Scope::per_rank);
    for (trainer.resume(); trainer.at.step < 3; trainer.train_to(trainer.at.step + 1))
      trainer.manager.before_update();
    trainer.manager.close();
  });
  CHECK(errors == std::vector<std::string>(2));
  for (const char* name : {shared_name, "rank-00001-1.data"})
    CHECK(fs::hard_link_count(folder_of(temp.path, 3) / name) == 3);
  for (const CheckpointInfo& info : Store(temp.path).verify()) CHECK(info.status == Status::ok);
}
