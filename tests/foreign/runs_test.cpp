#include "foreign/support.hpp"
#include "support/process.hpp"
#include "support/simulated_store.hpp"

using namespace ckpt;
using namespace ckpt::internal;

namespace {

void write_llmc_run(FileSystem& disk, const fs::path& folder, const std::vector<int>& steps) {
  create_directories(disk, folder);
  for (const int step : steps) {
    for (const auto& [name, content] : llmc_checkpoint(step)) write_file(disk, folder / name, content);
  }
  sync_directory(disk, folder);
}

}  // namespace

TEST_CASE("numbered files go by number, each series by itself, and nothing else is touched") {
  const TempDir run;
  for (const int epoch : {10, 9, 2, 1})
    write_text(run / fmt::format("checkpoint_epoch{}.pt", epoch), pt_file(epoch));
  for (const int epoch : {1, 2, 3}) write_text(run / fmt::format("ema_epoch{}.pt", epoch), pt_file(epoch));
  write_text(run / "checkpoint_epoch11.pt", pt_file(11).substr(0, 900));
  write_text(run / "checkpoint_epoch0.pt", "<html>");
  for (const char* other : {"resnet18.pt", "resnet50.pt", "checkpoint_epoch3.pt.part"})
    write_text(run / other, pt_file(0));
  CHECK(live_steps(run.path) == Steps{0, 1, 2, 9, 10, 1, 2, 3});

  const auto before = contents_of(run.path);
  CHECK(run_ckpt({"prune", run.path}).status == 0);
  CHECK(run_ckpt({"prune", run.path, "--keep-last", "1", "--dry-run"}).status == 0);
  CHECK_THAT(run_ckpt({"rollback", run.path, "2"}).err,
             ContainsSubstring("checkpoint_epoch2.pt or ema_epoch2.pt"));
  CHECK(contents_of(run.path) == before);

  CHECK(run_ckpt({"policy", run.path, "--keep-last", "2"}).status == 0);
  CHECK(run_ckpt({"prune", "--recursive", "--quiet", run.path}).status == 0);
  CHECK(visible_names(run.path) == NameSet{"checkpoint_epoch0.pt", "checkpoint_epoch9.pt",
                                           "checkpoint_epoch10.pt", "checkpoint_epoch11.pt", "ema_epoch2.pt",
                                           "ema_epoch3.pt", "resnet18.pt", "resnet50.pt",
                                           "checkpoint_epoch3.pt.part", "ckpt.toml"});
}

TEST_CASE("a pattern, the best by loss, and a damaged newest file") {
  const TempDir run;
  for (const int step : {1, 2, 3, 4})
    write_text(run / fmt::format("G{}.pth", step), pt_file(step, step == 2 ? 0.1 : 1.0));
  CHECK(run_ckpt({"list", run.path}).status == 1);
  CHECK(run_ckpt({"list", run.path, "--pattern", "D{step}.pth"}).status == 1);
  Store store(run.path, {}, "G{step}.pth");
  CHECK(store.find("best").step == 2);
  store.prune({.overrides = {.keep_last = 2, .keep_best = 1}});
  CHECK(visible_names(run.path) == NameSet{"G2.pth", "G3.pth", "G4.pth"});
  flip_bit(run / "G4.pth", 1000);
  CHECK_THAT(store.prune({.overrides = {.keep_last = 1}}).warnings.at(0), ContainsSubstring("CRC"));
  CHECK(visible_names(run.path) == NameSet{"G3.pth", "G4.pth"});
  error_from(ErrorCode::damaged, [&] { store.rollback("4"); });
}

TEST_CASE("what a rollback set aside stays for keep_abandoned_for, and latest.pt follows") {
  const TempDir run;
  for (const int step : {1, 2, 3}) write_text(run / fmt::format("model_{}.pt", step), pt_file(step));
  write_text(run / "model_latest.pt", pt_file(4));
  Store store(run.path);
  CHECK(steps_of(store.rollback("1").abandoned) == Steps{2, 3});
  CHECK(visible_names(run.path) == NameSet{"model_1.pt", "model_latest.pt"});
  CHECK(read_text(run / "model_latest.pt") == pt_file(1));
  store.prune({.overrides = {.keep_last = 1}});
  CHECK(store.list(true).size() == 4);
  store.prune({.overrides = {.keep_abandoned_for = std::chrono::seconds(0)}});
  CHECK(store.list(true).size() == 1);
  CHECK(fs::is_empty(run / ".ckpt-rollback"));
  error_from(ErrorCode::invalid_state, [&] { store.undo_rollback(); });
}

TEST_CASE("a prune keeps what a trainer needs, and leaves alone what may be of several runs") {
  const auto [deleted, kept, pattern] = GENERATE(table<NameSet, NameSet, std::string>(
      {{{"epoch0_step500.pt", "epoch0_step1000.pt"}, {"epoch1_step500.pt"}, ""},
       {{"model_ep1.pt", "optimizer_ep1.pt"}, {"model_ep2.pt", "model_ep3.pt", "optimizer_ep2.pt"}, ""},
       {{}, {"epoch=0-loss=0.5.ckpt", "epoch=0-loss=0.4.ckpt", "epoch=1-loss=0.3.ckpt"}, ""},
       {{}, {"epoch=0.ckpt", "epoch=0-v1.ckpt", "epoch=1.ckpt"}, ""},
       {{}, {"D_1.pth", "D_2.pth", "G_1.pth", "G_2.pth"}, "*_{step}.pth"}}));
  const TempDir run;
  for (const NameSet& names : {deleted, kept}) {
    for (const std::string& name : names) write_text(run / name, pt_file(0));
  }
  Store store(run.path, {}, pattern);
  CHECK(store.prune({.overrides = {.keep_last = 1, .keep_best = 1, .best_metric = "nowhere"}}).freed_bytes ==
        0);
  CHECK(store.prune({.overrides = {.keep_last = 1}}).warnings.empty() == !deleted.empty());
  CHECK(visible_names(run.path) == kept);
}

TEST_CASE("an undo needs no pattern, and what it sets aside can be rolled back to") {
  const TempDir run;
  for (const int step : {1, 2, 3}) write_text(run / fmt::format("net_{}.pth", step), pt_file(step));
  Store named(run.path, {}, "net_{step}.pth");
  named.rollback("1");
  write_text(run / "net_2.pth", pt_file(22));
  CHECK(Store(run.path).undo_rollback().latest.step == 3);
  CHECK(read_text(run / "net_2.pth") == pt_file(2));
  CHECK(named.rollback(named.list(true).back().id).latest.id == "net_2.pth");
  CHECK(visible_names(run.path) == NameSet{"net_1.pth", "net_2.pth"});
  CHECK(read_text(run / "net_2.pth") == pt_file(22));
  CHECK(named.list(true).size() == 4);
}

TEST_CASE("an llm.c folder counts only what is DONE, and imports with its moments") {
  const TempDir temp;
  write_llmc_run(real_file_system(), temp / "log", {20, 40, 60, 80, 100, 120, 140});
  fs::remove(temp / "log/DONE_00000140");
  Store store(temp / "log");
  store.prune({.overrides = {.keep_last = 2, .major_every = 40}});
  CHECK(steps_of(store.list()) == Steps{40, 80, 100, 120});
  CHECK(visible_names(temp / "log").size() == 4 * 4 + 3);
  fs::resize_file(temp / "log/state_00000120_00001.bin", 2000);
  CHECK(store.find("latest").step == 100);

  CHECK(import_checkpoint(Store(temp / "log/model_00000100.bin").open(), temp / "run").step == 100);
  const Checkpoint imported = Store(temp / "run").open();
  CHECK(imported.state().at("optimizer").as<Map>().find("master_weights"));
  CHECK(diff(imported, store.open("100")).empty());
}

TEST_CASE(
    "a power cut in a prune, a rollback or an undo leaves llm.c only whole checkpoints, and loses none") {
  const int operation = GENERATE(0, 1, 2);
  std::mt19937 random(1);
  SimulatedFileSystem disk;
  const fs::path folder = context_on(disk).directory;
  disk.moves_between_folders = true;
  write_llmc_run(disk, folder, {1, 2, 3});
  if (operation == 2) store_on(disk).rollback("1");
  std::vector<std::unique_ptr<SimulatedFileSystem>> images;
  disk.hook = [&](const auto& next) {
    if (next.changes) images.push_back(disk.after_power_cut(random, 0.5));
  };
  if (operation == 0) store_on(disk).prune({.overrides = {.keep_last = 1}});
  if (operation == 1) store_on(disk).rollback("1");
  if (operation == 2) store_on(disk).undo_rollback();
  disk.hook = {};
  REQUIRE(images.size() > 8);
  for (const auto& image : images) {
    image->moves_between_folders = true;
    for (const int step : {1, 2, 3}) {
      if (image->status(folder / fmt::format("DONE_{:08}", step)))
        REQUIRE(store_on(*image).find(std::to_string(step)).status == Status::ok);
    }
    if (operation == 0) {
      REQUIRE(store_on(*image).find("latest").step == 3);
      continue;
    }
    if (store_on(*image).list().size() < 3) store_on(*image).undo_rollback();
    REQUIRE(steps_of(store_on(*image).list()) == Steps{1, 2, 3});
  }
}
