#include <cmath>

#include "ckpt/convert.hpp"
#include "save/save_once.hpp"
#include "store/removal.hpp"
#include "support/commit.hpp"
#include "support/foreign_files.hpp"
#include "support/process.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

// A deletion needs proof. Each test here gives a prune a misleading view of a run.

namespace {

fs::path folder_at(const fs::path& run, std::int64_t step) { return run / fmt::format("step-{:08}", step); }

Store two_days_later(const fs::path& run) {
  return Access::make<Store>(
      Context{.directory = run, .now = [] { return system_time() + std::chrono::days(2); }});
}

Steps folders_in(const fs::path& run) { return steps_of(Store(run).list(true)); }

}  // namespace

TEST_CASE(
    "a short or missing file costs no major or pin, and a minor only after a day beside a newer good one") {
  const TempDir temp;
  train(temp.path, 9, {.every = 1, .retention = {.major_every = 3}});
  Store(temp.path).pin("1");
  const std::string name = GENERATE("rank-00000.data", "rank-00000.index", "manifest.json");
  const bool is_short = GENERATE(false, true);
  for (const std::int64_t step : {1, 2, 3, 4, 5, 6, 8, 9}) {
    const fs::path file = folder_at(temp.path, step) / name;
    if (is_short) fs::resize_file(file, 10);
    if (!is_short) fs::remove(file);
  }
  const PruneOptions options{.overrides = {.keep_last = 1}};
  Store(temp.path).verify();
  Store(temp.path).prune(options);
  ToyTrainer(temp.path, {.retention = {.major_every = 3}}).resume();
  CHECK(folders_in(temp.path) == Steps{1, 2, 3, 4, 5, 6, 7, 8, 9});

  two_days_later(temp.path).prune({.overrides = {.keep_last = 1, .keep_best = 1}});
  CHECK(folders_in(temp.path).size() == 9);
  two_days_later(temp.path).prune(options);
  CHECK(folders_in(temp.path) == Steps{1, 3, 6, 7, 8, 9});
}

TEST_CASE("nothing is deleted while the run has no good checkpoint") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.retention = {.keep_last = 1, .max_bytes = 1}, .async = false});
  for (const std::int64_t step : {1, 2, 3}) trainer.manager.save({.step = step}, {.loss = NAN});
  CHECK(Store(temp.path).prune().decisions.at(0).reason == "the run has no good checkpoint");
  CHECK(folders_in(temp.path) == Steps{1, 2, 3});
  trainer.manager.save({.step = 4}, {.loss = 1});
  CHECK(folders_in(temp.path) == Steps{4});
}

TEST_CASE("recorded damage is found again before it costs a checkpoint") {
  const TempDir temp;
  train(temp.path, 7, {.every = 1, .retention = {.major_every = 3}});
  for (const std::int64_t step : {1, 2, 3, 4, 5}) damage_data(folder_at(temp.path, step));
  Store(temp.path).verify();
  damage_data(folder_at(temp.path, 1));  // The second flip mends it.
  Store(temp.path).prune();
  CHECK(folders_in(temp.path) == Steps{1, 3, 4, 5, 6, 7});
  CHECK(Store(temp.path).find("1").status == Status::ok);
  two_days_later(temp.path).prune();
  CHECK(folders_in(temp.path) == Steps{1, 4, 5, 6, 7});
}

TEST_CASE("damage that only one rank sees is not put on record") {
  const TempDir temp;
  train(temp / "run", 3, {.every = 1});
  copy_tree(temp / "run", temp / "view");
  fs::remove(temp / "view/writer.json");
  fs::create_symlink(temp / "run/writer.json", temp / "view/writer.json");
  fs::remove(temp / "view/step-00000003/rank-00000.data");
  MemoryJob job;
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    ToyTrainer(temp / (ranks->rank() == 0 ? "run" : "view"), RankTrainer::with(ranks, {})).resume();
  });
  for (const std::string& error : errors) CHECK_THAT(error, ContainsSubstring("rank 0 reads it whole"));
  CHECK(resumed_step(temp / "run") == 3);
}

TEST_CASE("a prune waits for the files that tell it what to keep") {
  const TempDir temp;
  train(temp / "run", 6, {.every = 1});
  Store store(temp / "run", [](LogLevel, std::string_view) {});
  store.pin("1");
  for (const int step : {1, 2, 3, 4, 5, 6})
    store.record(std::to_string(step), {{"val", step == 2 ? 0 : step}});
  store.set_policy({.keep_best = 1, .best_metric = "val"});
  const auto late =
      GENERATE(std::vector<std::string>{"state.json", "writer.json"},
               std::vector<std::string>{"state.json", "writer.json", "ckpt.toml", "events.jsonl"},
               std::vector<std::string>{"ckpt.toml"}, std::vector<std::string>{"step-00000002/metrics.json"});
  CAPTURE(late);
  for (const std::string& name : late) fs::rename(temp / "run" / name, temp / fs::path(name).filename());
  run_ckpt({"verify", temp / "run"});
  run_ckpt({"prune", temp / "run", "--keep-last", "1"});
  for (const std::string& name : late) fs::rename(temp / fs::path(name).filename(), temp / "run" / name);
  store.prune({.overrides = {.keep_last = 1}});
  CHECK(folders_in(temp / "run") == Steps{1, 2, 6});
}

TEST_CASE("neither a prune nor a trainer goes by half a policy while ckpt.toml is missing or empty") {
  const TempDir temp;
  const Options options{.every = 1, .retention = {.keep_last = 2}, .async = false};
  train(temp.path, 1, options);
  Store(temp.path).set_policy({.keep_last = 50});
  train(temp.path, 5, options);
  const std::string policy = read_text(temp / "ckpt.toml");
  fs::remove(temp / "ckpt.toml");
  if (GENERATE(false, true)) write_text(temp / "ckpt.toml", "");
  CHECK_THAT(run_ckpt({"prune", temp.path, "--keep-last", "1"}).err, ContainsSubstring("`ckpt policy`"));
  if (GENERATE(false, true)) fs::remove(temp / "state.json");
  save_once({temp.path, Log::silent()}, options, {}, {.at = {.step = 6}});

  ToyTrainer trainer(temp.path, options);
  trainer.resume({.skip = {"model"}});
  trainer.train_to(7);
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("`ckpt policy`"));
  CHECK(folders_in(temp.path).size() == 7);
  SECTION("the file arrives") {
    write_text(temp / "ckpt.toml", policy);
    trainer.train_to(8);
    CHECK(folders_in(temp.path).size() == 8);
  }
  SECTION("the user sets a new policy") {
    Store(temp.path).set_policy({.keep_last = 2});
    trainer.train_to(8);
    CHECK(folders_in(temp.path) == Steps{7, 8});
  }
}

TEST_CASE("a trainer writes its policy again after a ckpt.toml of its own was removed") {
  const TempDir temp;
  const Options options{.every = 1, .retention = {.keep_last = 2}};
  train(temp.path, 3, options);
  fs::remove(temp / "ckpt.toml");
  train(temp.path, 5, options);
  CHECK(folders_in(temp.path) == Steps{4, 5});
}

TEST_CASE("an empty ckpt.toml in a new run does not keep it from being pruned") {
  const TempDir temp;
  write_text(temp / "ckpt.toml", "");
  train(temp.path, 3, {.every = 1});
  CHECK(Store(temp.path).prune({.overrides = {.keep_last = 1}}).warnings.empty());
  CHECK(folders_in(temp.path) == Steps{3});
}

TEST_CASE("the best of a run whose state does not list its metrics outlasts a late metrics.json") {
  const TempDir temp;
  const fs::path run = temp / "run";
  train(run, 6, {.every = 1});
  const std::string as_in_first_release = read_text(run / "state.json");
  for (const int step : {1, 2, 3, 4, 5, 6}) Store(run).record(std::to_string(step), {{"val", step}});
  write_text(run / "state.json", as_in_first_release);
  const bool has_restarted = GENERATE(false, true);
  if (has_restarted) {
    train(run, 7, {});
    fs::remove(run / "events.jsonl");
  }
  Store(run).set_policy({.keep_last = 1, .keep_best = 1, .best_metric = "val"});
  for (const int step : {1, 2, 3})
    fs::rename(folder_at(run, step) / "metrics.json", temp / std::to_string(step));
  if (GENERATE(false, true)) Store(run).prune();
  train(run, 8, {});
  for (const int step : {1, 2, 3})
    fs::rename(temp / std::to_string(step), folder_at(run, step) / "metrics.json");
  Store(run).prune();
  CHECK(folders_in(run) == (has_restarted ? Steps{1, 7, 8} : Steps{1, 8}));
}

TEST_CASE("a marker that a copy has kept does not make a checkpoint a leftover") {
  const TempDir temp;
  const fs::path run = temp / "run";
  const Options options{.every = 1, .retention = {.keep_last = 1, .major_every = 1}};
  train(run, 3, options);
  const fs::path folder = folder_at(run, GENERATE(1, 2, 3));
  write_text(new_save_marker(folder), "");
  fs::rename(folder / "manifest.json", temp / "on its way");
  if (GENERATE(false, true)) fs::remove(run / "events.jsonl");
  CHECK(two_days_later(run).prune().freed_bytes == 0);
  ToyTrainer(run, options).resume();
  fs::rename(temp / "on its way", folder / "manifest.json");
  CHECK(steps_of(Store(run).verify()) == Steps{1, 2, 3});
  for (const CheckpointInfo& info : Store(run).verify()) CHECK(info.status == Status::ok);
}

TEST_CASE("a resume takes a checkpoint whose damage was recorded before a copy had filled it") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  const fs::path data = folder_at(temp.path, 3) / "rank-00000.data";
  const std::string bytes = read_text(data);
  write_text(data, std::string(bytes.size(), '\0'));
  Store(temp.path).prune({.overrides = {.keep_last = 1}});
  CHECK(resumed_step(temp.path) == 2);
  write_text(data, bytes);
  REQUIRE(Store(temp.path).find("3").status == Status::damaged);

  const TempDir other;
  ToyTrainer tuner(other.path);
  tuner.resume({.init_from = temp.path});
  CHECK(tuner.weights == ToyTrainer::weights_at(3));
  CHECK(resumed_step(temp.path) == 3);
  CHECK(Store(temp.path).find("3").status == Status::ok);
}

TEST_CASE("partial checkpoints that stay for good are named once they have settled") {
  const TempDir temp;
  train(temp.path, 5, {.every = 1, .retention = {.keep_best = 1, .max_bytes = 1 << 30}});
  Store(temp.path).pin("1");
  for (const int step : {1, 2, 3}) fs::remove(folder_at(temp.path, step) / "manifest.json");
  CHECK(Store(temp.path).prune().warnings.empty());
  CHECK_THAT(two_days_later(temp.path).prune().warnings.at(0),
             ContainsSubstring("in step-00000002, step-00000003 (") && ContainsSubstring("max_bytes"));
}

TEST_CASE("a free lock does not make a save under way a leftover") {
  const TempDir temp;
  train(temp.path, 1, {});
  const Context context{temp.path};
  StoreWriter writer(context, {});
  const Manifest manifest = writer.begin({.at = {.step = 2}});
  // A second mount has locks of its own, as a new file has.
  fs::remove(temp / ".writer.lock");
  write_text(temp / ".writer.lock", "");
  CHECK(Store(temp.path).prune().decisions.back().reason == "its writer may be alive");
  CHECK(fs::exists(temp / manifest.identity.id / "origin.json"));
}

TEST_CASE("a cached listing does not make a committed checkpoint a leftover") {
  SimulatedFileSystem disk;
  const Context context = context_on(disk);
  StoreWriter writer(context, {});
  const Manifest manifest = writer.begin({.at = {.step = 2}});
  bool has_committed = false;
  disk.hook = [&](const SimulatedFileSystem::Operation& operation) {
    if (operation.name == "rename" && !std::exchange(has_committed, true)) writer.commit(manifest);
  };
  CHECK_FALSE(remove_leftover(context, manifest.identity.id));
  CHECK(has_committed);
  for (const char* name : {"origin.json", "manifest.json"})
    CHECK(disk.status(context.directory / manifest.identity.id / name));
}

TEST_CASE("an import of weights alone pins the checkpoint that can be resumed, and a dry run says so") {
  const TempDir temp;
  for (const std::int64_t step : {1, 2})
    save_once({temp / "run"}, {.retention = {.keep_last = 2}}, {{"model", 1}, {"optimizer", 2}},
              {.at = {.step = step}});
  write_text(temp / "average.pt", pt_file(1));

  const auto before = contents_of(temp.path);
  const auto dry = run_ckpt({"import", temp / "average.pt", temp / "run", "--step", "3", "--dry-run"});
  CHECK_THAT(dry.out, ContainsSubstring("would import average.pt as step-00000003"));
  CHECK_THAT(dry.err,
             ContainsSubstring("step-00000002 would be pinned, because the import lacks its optimizer"));
  CHECK_THAT(dry.err, ContainsSubstring("step-00000001 would be deleted"));
  CHECK(contents_of(temp.path) == before);

  for (const char* step : {"2", "3"})
    CHECK(run_ckpt({"import", temp / "average.pt", temp / "run", "--step", step}).status == 0);
  Store(temp / "run").prune({.overrides = {.keep_last = 1}});
  CHECK(folders_in(temp / "run") == Steps{2, 3});
  CHECK(Store(temp / "run").open("2").state().find("optimizer"));
}

TEST_CASE("an import also pins a newer checkpoint whose files have yet to arrive") {
  const TempDir temp;
  for (const std::int64_t step : {1, 2})
    save_once({temp / "run"}, {}, {{"model", 1}, {"optimizer", 2}}, {.at = {.step = step}});
  write_text(temp / "average.pt", pt_file(1));
  const fs::path late = temp / "run/step-00000002/rank-00000.index";
  fs::rename(late, temp / "on its way");
  CHECK(run_ckpt({"import", temp / "average.pt", temp / "run", "--step", "3"}).status == 0);
  fs::rename(temp / "on its way", late);
  Store(temp / "run").prune({.overrides = {.keep_last = 1}});
  CHECK(folders_in(temp / "run") == Steps{1, 2, 3});
}
