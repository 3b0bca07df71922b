#include <cerrno>

#include "foreign/support.hpp"
#include "support/simulated_store.hpp"

// Pointer files, such as last_checkpoint, name the checkpoint that a tool resumes from.

namespace {

const NameSet pointed_run{"step_0005.pth", "step_0050.pth", "step_0500.pth", "step_5000.pth"};

}  // namespace

TEST_CASE("what a pointer file names stays") {
  const auto [name, text] = GENERATE(
      table<std::string, std::string>({{"last_checkpoint", "step_0050.pth"},
                                       {"last_checkpoint", "./step_0050.pth\r\n"},
                                       {"last_checkpoint", "/moved since/step5/step_0050.pth\n"},
                                       {"last_checkpoint", "C:\\runs\\step_0050.pth"},
                                       {"last_checkpoint.rank_0", "step_0050.pth"},
                                       {"latest", "step_0050"},
                                       {"latest", "global_step50\n"},
                                       {"latest_checkpointed_iteration.txt", "50\n"},
                                       {"LATEST.txt", " 0000050 "},
                                       {"best_checkpoint.txt", "out/step_0050.pth"},
                                       {"latest.json", R"({"path": "out/step_0050.pth", "world_size": 5})"},
                                       {"latest.json", R"({"iteration": 50, "loss": 0.5})"},
                                       {"checkpoint", "model_checkpoint_path: \"step_0050\"\n"}}));
  const TempDir run;
  write_checkpoints(run.path, pointed_run);
  write_text(run / name, text);
  const PruneReport report = prune_to_last(run.path, 1, GENERATE("", "step_{step}.pth"));
  CHECK(live_steps(run.path) == Steps{50, 5000});
  CHECK(report.decisions.at(1).reason == name + " names it");
  CHECK(report.warnings.empty());
}

TEST_CASE("other small files keep nothing") {
  const auto [name, text] =
      GENERATE(table<std::string, std::string>({{"last_run.log", "saved step_0050.pth"},
                                                {"elastic.txt", "50"},
                                                {"best_loss.txt", "0.50"},
                                                {"last_heartbeat", ""},
                                                {"latest", "release"},
                                                {"latest", "99999999999999999999"},
                                                {"last_checkpoint", "model_final.pth"}}));
  const TempDir run;
  write_checkpoints(run.path, pointed_run);
  write_text(run / name, text);
  prune_to_last(run.path, 1);
  CHECK(live_steps(run.path) == Steps{5000});
}

TEST_CASE("a log that passes for a pointer file does not stop pruning unnoticed") {
  const int named = GENERATE(5, 8);
  const TempDir run;
  std::string log;
  for (int epoch = 1; epoch <= 8; ++epoch) {
    write_checkpoints(run.path, {fmt::format("epoch_{}.pth", epoch)});
    if (epoch <= named) log += fmt::format("epoch {}: new best\n", epoch);
  }
  write_text(run / "best_log.txt", log);
  CHECK(prune_to_last(run.path, 8).warnings.empty());
  const PruneReport report = prune_to_last(run.path, 1);
  CHECK(live_steps(run.path).size() == (named == 8 ? 8 : 6));
  REQUIRE(report.warnings.size() == (named == 8 ? 1 : 0));
  if (named == 8) CHECK_THAT(report.warnings[0], ContainsSubstring("best_log.txt names 8 checkpoints"));
}

TEST_CASE("a pointer keeps a Trainer's folder, and every part of a checkpoint") {
  const TempDir run;
  for (const int step : {1, 10, 100}) {
    write_trainer_folder(run.path, step);
    for (const char* part : {"a_step{}_rank0.pt", "a_step{}_rank1.pt", "optim_step{}.pt"})
      write_text(run / fmt::format(fmt::runtime(part), step * 2), pt_file(0));
  }
  write_text(run / "latest", "/out/checkpoint-10/\n");
  write_text(run / "last_checkpoint", "a_step20_rank0.pt");
  prune_to_last(run.path, 1, "optim_step{step}.pt");
  prune_to_last(run.path, 1);
  CHECK(live_steps(run.path) == Steps{20, 200, 20, 200, 10, 100, 20, 200});
}

TEST_CASE("nothing is pruned while a pointer is being written, or can't be read") {
  const TempDir run;
  write_checkpoints(run.path, pointed_run);
  write_text(run / "last_checkpoint", "");
  CHECK_THAT(prune_to_last(run.path, 1).warnings.at(0), ContainsSubstring("last_checkpoint may name any"));
  CHECK(live_steps(run.path).size() == 4);
  set_age(run / "last_checkpoint", std::chrono::hours(1));
  prune_to_last(run.path, 1);
  CHECK(live_steps(run.path) == Steps{5000});

  SimulatedFileSystem disk;
  const fs::path folder = context_on(disk).directory;
  create_directories(disk, folder);
  for (const std::string& name : pointed_run) write_file(disk, folder / name, pt_file(0));
  write_file(disk, folder / "latest", "50");
  disk.hook = [](const SimulatedFileSystem::Operation& next) {
    if (next.name == "open" && next.path.filename() == "latest") throw SystemError(EACCES, "open", next.path);
  };
  CHECK_THAT(store_on(disk).prune({.overrides = {.keep_last = 1}}).warnings.at(0),
             ContainsSubstring("denied"));
  CHECK(store_on(disk).list().size() == 4);
}

TEST_CASE("a pointer follows a rollback in its own form, and the undo restores it") {
  const auto [name, before, after] = GENERATE(table<std::string, std::string, std::string>(
      {{"last_checkpoint", "step_5000.pth", "step_0050.pth"},
       {"last_checkpoint", "/a b/step_0500.pth\n", "/a b/step_0050.pth\n"},
       {"last_checkpoint", "step_0005.pth", "step_0050.pth"},
       {"latest", "step_5000", "step_0050"},
       {"latest", "global_step5000", "global_step50"},
       {"latest", "iter_0005000", "iter_0000050"},
       {"latest_checkpointed_iteration.txt", "5000\n", "50\n"},
       {"resume_from.txt", "out/step_0500.pth", "out/step_0050.pth"},
       {"best_checkpoint", "step_0500.pth", "step_0500.pth"},
       {"last_eval.txt", "step_0500.pth acc=0.93", "step_0500.pth acc=0.93"},
       {"last_uploaded_checkpoint", "step_0500.pth", "step_0500.pth"},
       {"latest", "step_0500.pth 0.93", "step_0500.pth 0.93"},
       {"latest", "saved to out/step_0500.pth", "saved to out/step_0500.pth"},
       {"latest", "fold500", "fold500"},
       {"current_fold", "500", "500"},
       {"current", "500", "500"},
       {"latest.json", R"({"step": 5000})", R"({"step": 5000})"}}));
  const TempDir run;
  write_checkpoints(run.path, pointed_run);
  write_text(run / name, before);
  Warnings warnings;
  Store store(run.path, warnings.logger());
  store.rollback("50", true);
  CHECK(read_text(run / name) == before);
  store.rollback("50");
  CHECK(read_text(run / name) == after);
  CHECK_THAT(warnings.text(), ContainsSubstring(name + (before == after ? " stays as it is" : " now names")));
  store.undo_rollback();
  CHECK(read_text(run / name) == before);
}

TEST_CASE("an undo never leaves a pointer at a checkpoint that is gone") {
  const bool was_there = GENERATE(false, true);
  const TempDir run;
  write_checkpoints(run.path, pointed_run);
  if (was_there) write_text(run / "last_checkpoint", "step_0005.pth");
  Warnings warnings;
  Store store(run.path, warnings.logger());
  store.rollback("50");
  write_checkpoints(run.path, {"step_0060.pth"});
  write_text(run / "last_checkpoint", "step_0060.pth");
  prune_to_last(run.path, 2);
  CHECK(live_steps(run.path) == Steps{50, 60});
  store.undo_rollback();
  CHECK(read_text(run / "last_checkpoint") == "step_5000.pth");
}

TEST_CASE("a number that names each rank's file follows the last rank's rollback") {
  const TempDir run;
  write_checkpoints(run.path, {"step1_rank0.pt", "step1_rank1.pt", "step2_rank0.pt", "step2_rank1.pt"});
  write_text(run / "latest", "2");
  Warnings warnings;
  Store store(run.path, warnings.logger());
  store.rollback("step1_rank0.pt");
  CHECK(read_text(run / "latest") == "2");
  store.rollback("step1_rank1.pt");
  CHECK(read_text(run / "latest") == "1");
  store.undo_rollback();
  store.undo_rollback();
  CHECK(read_text(run / "latest") == "2");
}

TEST_CASE("after a power cut in a rollback, the pointer names a checkpoint that is there") {
  std::mt19937 random(1);
  SimulatedFileSystem disk;
  disk.moves_between_folders = true;
  const fs::path folder = context_on(disk).directory;
  create_directories(disk, folder);
  for (const std::string& name : pointed_run) write_file(disk, folder / name, pt_file(0));
  replace_file(disk, folder / "last_checkpoint", "step_5000.pth");
  std::vector<std::unique_ptr<SimulatedFileSystem>> images;
  disk.hook = [&](const auto& next) {
    if (next.changes) images.push_back(disk.after_power_cut(random, 0.5));
  };
  store_on(disk).rollback("50");
  disk.hook = {};
  REQUIRE(images.size() > 8);
  for (const auto& image : images) {
    image->moves_between_folders = true;
    const auto named = [&] { return read_file(*image, folder / "last_checkpoint", 100).value(); };
    REQUIRE(image->status(folder / named()));
    if (named() != "step_5000.pth") store_on(*image).undo_rollback();
    REQUIRE(named() == "step_5000.pth");
    REQUIRE(store_on(*image).list().size() == 4);
  }
}
