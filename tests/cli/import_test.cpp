#include "formats/native/index.hpp"
#include "save/save_once.hpp"
#include "support/foreign_files.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

// What an import does to the checkpoints that a run already has.

TEST_CASE("a dry run of an import foretells the real one") {
  const TempDir temp;
  const fs::path run = temp / "run";
  for (const std::int64_t step : {1, 2})
    save_once({run}, {.retention = {.keep_last = 2}}, {{"model", 1}, {"optimizer", 2}},
              {.at = {.step = step}});
  write_text(temp / "average.pt", pt_file(7));
  std::optional<ToyTrainer> trainer;
  int status = 0;
  std::optional<std::vector<std::string>> deleted;
  SECTION("all is well") { deleted = {"step-00000001"}; }
  SECTION("ckpt.toml has a typo") {
    write_text(run / "ckpt.toml", "kep_last = 1\n");
    deleted.emplace();
  }
  SECTION("ckpt.toml is missing") { fs::remove(run / "ckpt.toml"); }
  SECTION("state.json is missing") { fs::remove(run / "state.json"); }
  SECTION("the file is damaged") {
    flip_bit(temp / "average.pt", pt_file(7).find(std::string(100, '\7')));
    status = 3;
  }
  SECTION("a trainer has the run") {
    trainer.emplace(run);
    status = 4;
  }

  const auto before = contents_of(temp.path);
  const Outcome dry = run_ckpt({"import", temp / "average.pt", run, "--step", "3", "--json", "--dry-run"});
  CHECK(contents_of(temp.path) == before);
  const Outcome real = run_ckpt({"import", temp / "average.pt", run, "--step", "3", "--json"});
  REQUIRE(dry.status == status);
  REQUIRE(real.status == status);
  if (status != 0) return;
  CHECK((dry.json().at("dry_run") == true && real.json().at("dry_run") == false));
  for (const char* field : {"id", "kind", "parent", "newly_pinned", "deleted"})
    CHECK(dry.json().at(field) == real.json().at(field));
  CHECK(Store(run).find("2").pinned);
  if (!deleted) return;
  CHECK(real.json().at("deleted").get<std::vector<std::string>>() == *deleted);
  CHECK(real.json().at("newly_pinned") == nlohmann::json::array({"step-00000002"}));
}

TEST_CASE("an import pins a checkpoint for its other ranks' state, but not for their generators") {
  const std::string part = GENERATE("rng", "optimizer", "model.running_mean");
  const TempDir temp;
  const Value ranks = Tagged(ranks_tag, Map{{std::int64_t{1}, Map{{part, Map{{"x", 1}}}}}});
  save_once({temp / "run"}, {.retention = {.keep_last = 1}}, {{"model", 1}, {"rng", 2}, {ranks_name, ranks}},
            {.at = {.step = 1}});
  write_text(temp / "whole.pt", pt_file(1));
  CHECK(run_ckpt({"import", temp / "whole.pt", temp / "run", "--step", "2"}).err.empty() == (part == "rng"));
  CHECK(live_steps(temp / "run") == (part == "rng" ? Steps{2} : Steps{1, 2}));
}
