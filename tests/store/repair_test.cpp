#include <random>

#include "save/save_once.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

namespace {

// What a user sees of each checkpoint's place in the run.
std::vector<std::string> places_in(const fs::path& run, bool with_pins = true) {
  std::vector<std::string> rows;
  for (const CheckpointInfo& info : Store(run).list(true))
    rows.push_back(fmt::format("{} live={} pinned={} copied={}", info.id, info.live, with_pins && info.pinned,
                               info.copied_in));
  return rows;
}

}  // namespace

TEST_CASE("repair rebuilds the line and the pins of any history", "[exhaustive]") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const TempDir temp;
    std::mt19937 random(seed);
    train(temp.path, 2, {.every = 1});
    const std::string backup = read_text(temp / "state.json");
    Store store(temp.path);
    int undoable = 0;
    for (int round = 0; round < 10; ++round) {
      const auto all = store.list(true);
      const std::string id = all[random() % all.size()].id;
      const std::string head = store.find("latest").id;
      const auto choice = round == 0 ? 0 : random() % 5;
      if (choice == 0) train(temp.path, store.find("latest").step + 2, {.every = 1});
      if (choice == 1) undoable += store.rollback(id).latest.id != head ? 1 : 0;
      if (choice == 2 && undoable-- > 0) store.undo_rollback();
      if (choice == 3) store.pin(id);
      if (choice == 4) store.unpin(id);
      undoable = std::max(undoable, 0);
    }
    const auto expected = places_in(temp.path);
    for (const std::string_view fault : {"lost", "damaged", "outdated"}) {
      CAPTURE(seed, fault);
      const TempDir copy;
      copy_tree(temp.path, copy.path);
      if (fault == "lost") fs::remove(copy / "state.json");
      if (fault == "damaged") flip_bit(copy / "state.json", 40);
      if (fault == "outdated") write_text(copy / "state.json", backup);
      REQUIRE(run_ckpt({"repair", copy.path}).status == 0);
      REQUIRE(places_in(copy.path) == expected);
      REQUIRE_THAT(run_ckpt({"repair", copy.path}).out, ContainsSubstring("nothing to repair"));
    }
  }
}

TEST_CASE("an older state.json stops resume and prune until it is repaired") {
  const TempDir temp;
  train(temp.path, 4, {.every = 1});
  const std::string backup = read_text(temp / "state.json");
  const bool was_rolled_back = GENERATE(false, true);
  if (was_rolled_back) Store(temp.path).rollback("3");
  if (!was_rolled_back) train(temp.path, 7, {.every = 1});
  write_text(temp / "state.json", backup);

  CHECK_THAT(error_from(ErrorCode::damaged, [&] { resumed_step(temp.path); }),
             ContainsSubstring("ckpt repair"));
  CHECK(run_ckpt({"prune", temp.path, "--keep-last", "1"}).status == 3);
  const auto before = contents_of(temp.path);
  CHECK_THAT(run_ckpt({"repair", temp.path, "--dry-run"}).out, ContainsSubstring("would rebuild"));
  CHECK(contents_of(temp.path) == before);
  CHECK(run_ckpt({"repair", temp.path}).status == 0);
  CHECK(read_text(temp / "state.json.before-repair") == backup);
  CHECK(resumed_step(temp.path) == (was_rolled_back ? 3 : 7));
}

TEST_CASE("a pin outlasts a state.json that is lost or older") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  const std::string backup = read_text(temp / "state.json");
  Store(temp.path).pin("1");
  write_text(temp / "state.json", backup);
  if (GENERATE(false, true)) fs::remove(temp / "state.json");
  CHECK_THAT(run_ckpt({"prune", temp.path, "--keep-last", "2"}).err, ContainsSubstring("ckpt repair"));
  train(temp.path, 5, {.retention = {.keep_last = 1}});
  CHECK(live_steps(temp.path) == Steps{1, 5});
}

TEST_CASE("without a whole log, repair pins everything and says so") {
  const TempDir temp;
  train(temp.path, 4, {.every = 1});
  Store(temp.path).rollback("2");
  train(temp.path, 3, {});
  const auto expected = places_in(temp.path, false);
  fs::remove(temp / "state.json");
  SECTION("no log") { fs::remove(temp / "events.jsonl"); }
  SECTION("a log that ends early") { fs::resize_file(temp / "events.jsonl", 300); }
  CHECK_THAT(run_ckpt({"repair", temp.path}).out, ContainsSubstring("every checkpoint is pinned"));
  CHECK(places_in(temp.path, false) == expected);
  CHECK(std::ranges::all_of(Store(temp.path).list(true), &CheckpointInfo::pinned));
}

TEST_CASE("repair follows a line whose early checkpoints are pruned, and refuses under a trainer") {
  const TempDir temp;
  const Options options{.every = 1, .retention = {.keep_last = 2, .major_every = 4}};
  train(temp.path, 10, options);
  Store(temp.path).rollback("9");
  train(temp.path, 15, options);
  const auto expected = places_in(temp.path);
  fs::remove(temp / "state.json");
  CHECK(run_ckpt({"repair", temp.path}).status == 0);
  CHECK(places_in(temp.path) == expected);
  const ToyTrainer trainer(temp.path);
  CHECK(run_ckpt({"repair", temp.path}).status == 4);
}

TEST_CASE("a running trainer keeps every pin, and goes on pruning, whatever happens to state.json") {
  const TempDir temp;
  const Options options{.every = 1, .retention = {.keep_last = 2}, .async = false};
  train(temp.path, 1, options);
  const std::string of_earlier_start = read_text(temp / "state.json");
  Store(temp.path).pin("1");
  {
    ToyTrainer trainer(temp.path, options);
    trainer.train_to(trainer.resume() + 2);
    const std::string of_this_start = read_text(temp / "state.json");
    Store(temp.path).pin("3");
    if (GENERATE(false, true)) trainer.train_to(4);
    const int fault = GENERATE(0, 1, 2, 3);
    CAPTURE(fault);
    fs::remove(temp / "state.json");
    if (fault > 0)
      write_text(temp / "state.json", fault == 1 ? "" : fault == 2 ? of_earlier_start : of_this_start);
    if (GENERATE(false, true)) trainer.manager.record(trainer.at, {{"val", 1}});
    trainer.train_to(9);
    CHECK_FALSE(trainer.warnings.text().empty());
  }
  CHECK(live_steps(temp.path) == Steps{1, 3, 8, 9});
  train(temp.path, 11, options);
  CHECK(live_steps(temp.path) == Steps{1, 3, 10, 11});
}

TEST_CASE("pins and unpins beside a running trainer cause no warning") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1, .retention = {.keep_last = 1}, .async = false});
  for (const int step : {1, 2, 3}) {
    trainer.train_to(step);
    Store(temp.path).pin("latest");
    if (step == 2) Store(temp.path).unpin("1");
  }
  trainer.train_to(5);
  CHECK(live_steps(temp.path) == Steps{2, 3, 5});
  CHECK(trainer.warnings.text().empty());
}

TEST_CASE("a state.json that is damaged after the resume costs neither a save nor a record") {
  const TempDir temp;
  train(temp.path, 1, {});
  ToyTrainer trainer(temp.path, {.every = 1, .async = GENERATE(false, true)});
  trainer.resume();
  write_text(temp / "state.json", "{");
  trainer.train_to(2);
  trainer.manager.wait();
  write_text(temp / "state.json", "{");
  trainer.manager.record(trainer.at, {{"val", 1}});
  trainer.manager.close();
  CHECK(Store(temp.path).find("2").metadata->metrics.at("val") == 1);
  CHECK(resumed_step(temp.path) == 2);
}

TEST_CASE("a save without a Manager repairs a damaged or outdated state.json, warns, and deletes nothing") {
  const TempDir temp;
  train(temp.path, 1, {});
  const std::string backup = read_text(temp / "state.json");
  train(temp.path, 3, {.every = 1});
  Store(temp.path).pin("2");
  Store(temp.path).set_policy({.keep_last = 1});
  write_text(temp / "state.json", GENERATE(false, true) ? backup : "");
  Warnings warnings, later;
  save_once({temp.path, Log(warnings.logger())}, {}, {}, {.at = {.step = 4}});
  CHECK_THAT(warnings.text(), ContainsSubstring("has been rebuilt"));
  CHECK(live_steps(temp.path) == Steps{1, 2, 3, 4});
  save_once({temp.path, Log(later.logger())}, {}, {}, {.at = {.step = 5}});
  CHECK(later.text().empty());
  CHECK(live_steps(temp.path) == Steps{2, 5});
}

TEST_CASE("readers warn of a state.json that is lost, damaged or older, and find the real latest") {
  const TempDir temp;
  train(temp.path, 2, {.every = 1});
  const std::string backup = read_text(temp / "state.json");
  train(temp.path, 7, {.every = 1});
  Store(temp.path).rollback("5");
  const std::string_view fault = GENERATE("lost", "damaged", "outdated");
  fs::remove(temp / "state.json");
  if (fault != "lost") write_text(temp / "state.json", fault == "damaged" ? "" : backup);
  const auto before = contents_of(temp.path);

  Warnings warnings;
  const Store store(temp.path, warnings.logger());
  CHECK(store.open().info().step == 5);
  CHECK_THAT(warnings.text(), ContainsSubstring("ckpt repair"));
  CHECK(steps_of(store.list()) == Steps{1, 2, 3, 4, 5});
  CHECK(run_ckpt({"verify", temp.path}).status == (fault == "lost" ? 0 : 3));
  if (fault != "lost") CHECK(run_ckpt({"pin", temp.path, "1"}).status == 3);
  const TempDir other;
  ToyTrainer tuner(other.path);
  tuner.resume({.init_from = temp.path});
  CHECK(tuner.weights == ToyTrainer::weights_at(5));
  CHECK(contents_of(temp.path) == before);
}

TEST_CASE("a whole backup that is copied over its run does not set the run back") {
  const TempDir temp;
  const fs::path run = temp / "run";
  const Options options{.every = 1, .retention = {.keep_last = GENERATE(2, 9)}};
  train(run, 2, options);
  copy_tree(run, temp / "backup");
  train(run, 7, options);
  fs::copy(temp / "backup", run, fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { resumed_step(run); }), ContainsSubstring("ckpt repair"));
  CHECK(run_ckpt({"repair", run}).status == 0);
  CHECK(resumed_step(run) == 7);
}

TEST_CASE("a fork's checkpoint that continues the run stays a copy until a repair is asked for") {
  const TempDir temp;
  const fs::path run = temp / "run";
  train(run, 2, {.every = 1});
  copy_tree(run, temp / "fork");
  train(temp / "fork", 3, {});
  copy_tree(temp / "fork/step-00000003", run / "step-00000003");
  CHECK(run_ckpt({"list", run}).err.empty());
  CHECK(resumed_step(run) == 2);
  CHECK_THAT(run_ckpt({"repair", run}).out, ContainsSubstring("step-00000003, which continues the run"));
  CHECK(resumed_step(run) == 3);
}
