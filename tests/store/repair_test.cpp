#include <random>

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
