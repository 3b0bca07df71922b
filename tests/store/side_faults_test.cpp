
#include "save/save_once.hpp"
#include "store/visibility.hpp"
#include "support/process.hpp"
#include "support/simulated_store.hpp"

// No fault in the policy, the state or the disk's budget keeps a checkpoint from being saved.

TEST_CASE("with a typo in ckpt.toml, every way of saving warns, saves and deletes nothing") {
  const TempDir temp;
  const Options options{.every = 1, .retention = {.keep_last = 1, .major_every = 3}, .async = false};
  if (GENERATE(false, true)) train(temp.path, 1, options);
  const std::size_t before = Store(temp.path).list().size();
  const std::string typo = GENERATE("keep_lsat = 4", "keep_within = '1M'");
  write_text(temp / "ckpt.toml", "keep_last = 1\n" + typo);
  Warnings warnings;
  save_once({temp.path, Log(warnings.logger())}, options, {}, {.at = {.step = 1}});
  CHECK_THAT(warnings.text(), ContainsSubstring("nothing is pruned") && ContainsSubstring("line 2"));

  ToyTrainer trainer(temp.path, options);
  trainer.resume({.skip = {"model"}});
  trainer.train_to(4);
  CHECK(Store(temp.path).list().size() == before + 4);
  CHECK(Store(temp.path).find("3").metadata->kind == Kind::major);
  write_text(temp / "ckpt.toml", "keep_last = 1\nmajor_every = 3\n");
  trainer.train_to(5);
  CHECK(live_steps(temp.path) == Steps{3, 5});
}

TEST_CASE("a trainer whose directory is emptied warns, and has its policy again") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1, .retention = {.keep_last = 2}, .async = false});
  trainer.train_to(3);
  for (const auto& entry : fs::directory_iterator(temp.path)) {
    if (!entry.path().filename().native().starts_with('.')) fs::remove_all(entry);
  }
  trainer.train_to(7);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("were removed while the trainer was running"));
  CHECK(Store(temp.path).policy().keep_last == 2);
  CHECK(live_steps(temp.path) == Steps{6, 7});
}

TEST_CASE("saves without a Manager leave state.json as it is, and do not hide a stall") {
  const TempDir temp;
  const auto save = [](const fs::path& run, std::int64_t step) {
    save_once({run}, {.retention = {.keep_last = 2}}, {}, {.at = {.step = step}});
  };
  save(temp / "run", 1);
  const std::string state = read_text(temp / "run/state.json");
  for (std::int64_t step = 2; step <= 20; ++step) save(temp / "run", step);
  CHECK(read_text(temp / "run/state.json") == state);
  CHECK(live_steps(temp / "run") == Steps{19, 20});
  CHECK_FALSE(Store(temp / "run").status().finished);

  // What a copy of the run saves is still not taken for the original's.
  copy_tree(temp / "run", temp / "fork");
  save(temp / "fork", 21);
  copy_tree(temp / "fork/step-00000021", temp / "run/step-00000021");
  CHECK(Store(temp / "run").find("step-00000021").copied_in);
}

TEST_CASE("a budget is applied ahead of a save only if the disk lacks room, and spares the newest good one") {
  const auto [free, checkpoints_in_budget, during_save] = GENERATE(table<std::uint64_t, double, Steps>(
      {{1 << 30, 3.5, {1, 2, 3}}, {1000, 3.5, {2, 3}}, {1000, 0.5, {3}}, {1000, 9, {1, 2, 3}}}));
  SimulatedFileSystem disk;
  ToyTrainer trainer(context_on(disk), orderly({.every = 1}), 10'000);
  trainer.train_to(3);
  const auto size = static_cast<double>(store_on(disk).find("3").bytes);
  store_on(disk).set_policy({.max_bytes = static_cast<std::uint64_t>(checkpoints_in_budget * size)});
  disk.free = free;
  Steps seen;
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    if (operation.name == "mkdir") seen = steps_of(store_on(disk).list());
  };
  trainer.train_to(4);
  disk.hook = {};
  CHECK(seen == during_save);
}

TEST_CASE("a file whose status is stale is opened to find its size") {
  SimulatedFileSystem disk;
  write_file(disk, "/data", "1\n");
  // The rest of the file shows only once it is opened, as on NFS.
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    if (operation.name == "open") disk.append_lines("/data", "2\n");
  };
  CHECK(has_size(disk, "/data", 4));
  CHECK_FALSE(has_size(disk, "/data", 99));
  CHECK_FALSE(has_size(disk, "/nothing", 0));
}
