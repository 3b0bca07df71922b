#include <cmath>

#include "store/removal.hpp"
#include "support/commit.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

namespace {

const PruneOptions last_one{.overrides = {.keep_last = 1}};

// A writer that dies between its data and its manifest.
void die_while_saving(const fs::path& directory, const Host& host) {
  const int status = wait_for(start_child([&] {
    const Context context{.directory = directory, .host = host};
    StoreWriter writer(context, {});
    commit(writer, {.at = {.step = 9}}, [](const Path& folder, Manifest&) {
      write_text(folder / "rank-00000.data", "half");
      _exit(0);
    });
    return 1;
  }));
  REQUIRE(status == 0);
}

}  // namespace

TEST_CASE("a dry run gives each reason and the bytes that would really be freed") {
  const TempDir temp;
  train(temp / "run", 5, {.every = 1, .retention = {.major_every = 3}});
  Store store(temp / "run");
  store.pin("1");
  fs::create_hard_link(temp / "run/step-00000002/rank-00000.data", temp / "kept elsewhere");
  const auto before = contents_of(temp.path);
  const PruneReport plan = store.prune({.overrides = {.keep_last = 1}, .dry_run = true});
  CHECK(contents_of(temp.path) == before);
  std::vector<std::string> reasons;
  for (const auto& it : plan.decisions) reasons.push_back((it.keep ? "+" : "-") + it.reason);
  CHECK(reasons == std::vector<std::string>{"+pinned", "-minor, and outside the window", "+major",
                                            "-minor, and outside the window",
                                            "+the newest sound checkpoint"});

  CHECK(store.prune(last_one).freed_bytes == plan.freed_bytes);
  std::uint64_t gone = 0;
  for (const auto& [path, content] : before) gone += fs::exists(path) ? 0 : content.size();
  CHECK(plan.freed_bytes == gone - fs::file_size(temp / "kept elsewhere"));
  CHECK(store.policy() == Retention{.major_every = 3});
  store.unpin("1");
  store.prune(last_one);
  CHECK(live_steps(temp / "run") == Steps{3, 5});
}

TEST_CASE("the last older checkpoint goes only if a newer one is whole") {
  const TempDir temp;
  train(temp.path, 4, {.every = 1});
  fs::remove(temp / "step-00000004/rank-00000.index");
  damage_data(temp / "step-00000003");
  CHECK_THAT(Store(temp.path).prune(last_one).warnings.at(0), ContainsSubstring("step-00000003 is damaged"));
  CHECK(live_steps(temp.path) == Steps{2, 3, 4});
  CHECK(resumed_step(temp.path) == 2);
}

TEST_CASE("a trainer looks again at what it relies on before it deletes") {
  const TempDir temp;
  ToyTrainer trainer(
      temp.path,
      {.every = 1, .retention = {.keep_last = 2, .keep_best = 1, .best_metric = "val"}, .async = false});
  trainer.train_to(2);
  Store(temp.path).record("1", {{"val", 0.5}});
  trainer.train_to(5);
  Store(temp.path).pin("4");
  fs::remove(temp / "step-00000005/rank-00000.data");
  trainer.train_to(8);
  CHECK(live_steps(temp.path) == Steps{1, 4, 5, 7, 8});
}

TEST_CASE("NaN is never best, and never evicts the last finite checkpoint") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 1, .retention = {.keep_last = 1, .keep_best = 1}, .async = false});
  trainer.train_to(2);
  trainer.weights[0] = NAN;
  for (const std::int64_t step : {3, 4, 5}) trainer.manager.save({.step = step}, {.loss = 0.0});
  CHECK(live_steps(temp.path) == Steps{2, 5});
  CHECK(Store(temp.path).find("best").step == 2);
}

TEST_CASE("an open checkpoint is not deleted") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  Store store(temp.path);
  {
    const Checkpoint held = store.open("1");
    CHECK(store.prune(last_one).decisions.at(0).reason == "open in a reader");
    CHECK(run_ckpt({"prune", temp.path, "--keep-last", "1"}).status == 0);
    CHECK(live_steps(temp.path) == Steps{1, 3});
  }
  store.prune(last_one);
  CHECK(live_steps(temp.path) == Steps{3});
}

TEST_CASE("only what is provably ours is deleted") {
  const TempDir temp;
  train(temp / "run", 4, {.every = 1});
  write_text(temp / "run/step-00000001/notes.txt", "mine");
  write_text(temp / "run/step-00000000/rank-00000.data", "no marker");
  write_text(temp / "run/logs/manifest.json", "{}");
  fs::rename(temp / "run/step-00000002", temp / "archived");
  fs::create_directory_symlink(temp / "archived", temp / "run/step-00000002");
  fs::rename(temp / "run/step-00000003/rank-00000.data", temp / "data");
  fs::create_symlink(temp / "data", temp / "run/step-00000003/rank-00000.data");
  const auto archived = contents_of(temp / "archived");
  Store(temp / "run").prune(last_one);
  train(temp / "run", 5, {.retention = {.keep_last = 1}});
  CHECK(live_steps(temp / "run") == Steps{2, 5});
  CHECK(contents_of(temp / "archived") == archived);
  for (const char* name :
       {"run/step-00000001/notes.txt", "run/step-00000000/rank-00000.data", "run/logs/manifest.json", "data"})
    CHECK(fs::exists(temp / name));
}

TEST_CASE("a dead writer's leftover is cleared once that is proven") {
  const TempDir temp;
  train(temp.path, 1, {});
  const fs::path leftover = temp / "step-00000009";
  SECTION("on this host, by its lock") {
    die_while_saving(temp.path, Host::current());
    CHECK(Store(temp.path).list(true).back().status == Status::incomplete);
    CHECK(Store(temp.path).prune().freed_bytes > 0);
  }
  SECTION("from another host, by the next writer") {
    die_while_saving(temp.path, {"node7", "another boot"});
    CHECK(Store(temp.path).prune().decisions.back().reason == "its writer may be alive");
    CHECK(fs::exists(leftover));
    CHECK(resumed_step(temp.path) == 1);
  }
  SECTION("from another host, by a later commit") {
    ToyTrainer trainer(Context{.directory = temp.path, .host = {"node7", "another boot"}},
                       {.every = 1, .async = false});
    trainer.train_to(trainer.resume() + 9);
    fs::rename(leftover / "manifest.json",
               new_deletion_marker(leftover));  // This is a deletion that was cut short.
    Store(temp.path).prune();
  }
  CHECK_FALSE(fs::exists(leftover));
}

TEST_CASE("a live writer's folder is left alone") {
  const TempDir temp;
  train(temp.path, 1, {});
  const Context context{temp.path};
  StoreWriter writer(context, {});
  SnapshotWriter files(1);
  Snapshot snapshot({}, {});
  commit(writer, {.at = {.step = 2}}, [&](const Path& folder, Manifest& manifest) {
    const Written written = files.write(snapshot, *context.fs, folder / data_name(0), false);
    write_index(written, snapshot.trees, *context.fs, folder, manifest);
    CHECK(run_ckpt({"prune", temp.path, "--keep-last", "1"}).status == 0);
    CHECK(live_steps(temp.path) == Steps{1});
  });
  CHECK(Store(temp.path).verify("2").at(0).status == Status::ok);
}

TEST_CASE("verify puts damage on record, and takes it off after a repair") {
  const TempDir temp;
  train(temp.path, 2, {.every = 1});
  Store store(temp.path);
  damage_data(temp / "step-00000002");
  CHECK(store.find("2").status == Status::ok);
  CHECK_THAT(store.verify().at(1).problem, ContainsSubstring("model.weights"));
  CHECK(store.find("2").status == Status::damaged);
  damage_data(temp / "step-00000002");
  CHECK(store.verify("2").at(0).status == Status::ok);
  CHECK(resumed_step(temp.path) == 2);
}

TEST_CASE("an events file that can't be written blocks nothing") {
  const TempDir temp;
  train(temp.path, 1, {});
  CHECK_THAT(read_text(temp / "events.jsonl"), ContainsSubstring(R"("event":"saved","id":"step-00000001")"));
  fs::remove(temp / "events.jsonl");
  fs::create_directory(temp / "events.jsonl");
  train(temp.path, 3, {.every = 1, .retention = {.keep_last = 1}});
  CHECK(live_steps(temp.path) == Steps{3});
}

TEST_CASE("folders that have lost their manifests are no leftovers if they are pinned, or all there is") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  Store(temp.path).pin("1");
  fs::remove(temp / "step-00000001/manifest.json");
  Store(temp.path).prune();
  for (const char* id : {"step-00000002", "step-00000003"}) fs::remove(temp / id / "manifest.json");
  CHECK(Store(temp.path).prune().freed_bytes == 0);
  error_from(ErrorCode::damaged, [&] { resumed_step(temp.path); });
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{1, 2, 3});
}
