#include <cmath>
#include <sstream>

#include "retention/settings.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

TEST_CASE("list --json has its documented fields, oldest first") {
  const TempDir temp;
  {
    ToyTrainer trainer(temp.path, {.every = 20, .retention = {.keep_last = 2, .major_every = 100}});
    trainer.train_to(120);
    trainer.manager.save(trainer.at, {.loss = NAN});
  }
  fs::create_directory(temp / "step-00000130");
  const auto rows = run_ckpt({"list", temp.path, "--json", "--all"}).json();
  REQUIRE(rows.size() == 4);
  const nlohmann::json expected{{"id", "step-00000100"}, {"path", temp / "step-00000100"},
                                {"step", 100},           {"epoch", 0},
                                {"batch_index", 100},    {"loss", 0.01},
                                {"kind", "major"},       {"live", true},
                                {"status", "ok"}};
  for (const auto& [name, value] : expected.items()) CHECK(rows[0][name] == value);
  std::size_t bytes = 0;
  for (const auto& [path, content] : contents_of(temp / "step-00000100")) bytes += content.size();
  CHECK(rows[0]["bytes"] == bytes);
  CHECK(rows[0]["timestamp"].get<std::string>().ends_with('Z'));
  CHECK(rows[2]["loss"] == "NaN");
  CHECK((rows[3]["status"] == "incomplete" && rows[3]["epoch"].is_null() && rows[3]["live"] == false));
  CHECK(run_ckpt({"list", temp.path, "--json"}).json().size() == 3);
}

TEST_CASE("each command does its job, and reports in JSON") {
  const TempDir temp;
  const fs::path run = temp / "my run é/";
  train(run, 4, {.every = 1});
  const auto json = [&](const char* command, std::vector<std::string> words) {
    words.insert(words.begin(), {command, run, "--json"});
    const Outcome outcome = run_ckpt(words);
    INFO(outcome.err);
    REQUIRE(outcome.status == 0);
    return outcome.json();
  };
  const auto tensor = json("inspect", {"2", "--stats"})["tensors"][0];
  CHECK((tensor["name"] == "model.weights" && tensor["shape"][0] == 100 && tensor["max"] == 2 + 1.0F / 3 &&
         tensor["nan_count"] == 0));
  CHECK(json("verify", {}).size() == 4);
  CHECK(json("pin", {"1"})["pinned"] == true);
  CHECK(json("record", {"2", "val=0.5", "acc=1e-1"})["metrics"] ==
        nlohmann::json{{"val", 0.5}, {"acc", 0.1}});
  CHECK(json("policy", {"--keep-best", "1", "--best-metric=val", "--max-bytes", "1.5 TiB", "--keep-within",
                        "1h30m"})["keep_within"] == 5400);
  CHECK(json("policy", {"--unset", "keep-within", "--unset", "keep_best"})["max_bytes"] == 3LL << 39);
  CHECK(json("rollback", {"best", "--dry-run"})["abandoned"].size() == 2);
  CHECK(json("rollback", {"000003"})["latest"]["step"] == 3);
  CHECK(json("rollback", {"--undo"})["revived"][0]["step"] == 4);
  CHECK(json("prune", {"--keep-last", "1", "--dry-run"})["checkpoints"][1]["keep"] == false);
  CHECK(json("unpin", {"1"})["pinned"] == false);
  CHECK(json("prune", {"--keep-last", "02"})["freed_bytes"] > 0);
  CHECK(live_steps(run) == Steps{3, 4});
  CHECK(run_ckpt({"rollback", run / "step-00000003"}).status == 0);
  CHECK(live_steps(run) == Steps{3});
}

TEST_CASE("a wrong path, ref or flag gets one clear line and changes nothing") {
  const TempDir temp;
  const std::string run = temp / "run";
  train(run, 3, {.every = 1});
  write_text(temp / "photos/cat.jpg", "meow");
  const auto before = contents_of(temp.path);
  const std::vector<std::tuple<std::vector<std::string>, int, std::string>> cases{
      {{"list", temp / "nowhere"}, 1, "does not exist"},
      {{"prune", temp / "photos", "--keep-last", "1"}, 1, "not a run's directory"},
      {{"inspect", temp / "photos/cat.jpg"}, 1, "it is text"},
      {{"rollback", run, "7"}, 1, "no checkpoint at step 7"},
      {{"rollback", run, "--undo"}, 1, "no rollback to undo"},
      {{"verify", run, "lates"}, 1, "no checkpoint 'lates'"},
      {{"rollback", run}, 2, "either"},
      {{"rollback", run, "1", "--undo"}, 2, "either"},
      {{"prune", run, "--keep-last", "-1"}, 2, "--keep-last"},
      {{"prune", run, "--keep-last", "two"}, 2, "'two'"},
      {{"prune", run, "--keep-lst", "1"}, 2, "--keep-lst"},
      {{"prune", run, "--keep-within", "90"}, 2, "with a unit"},
      {{"prune", run + "/step-00000001", "--keep-last", "1"}, 2, "one checkpoint"},
      {{"prune", "--recursive", temp.path, "--keep-last", "1"}, 2, "no policy flags"},
      {{"run", run, "python", "train.py"}, 2, "goes after --"},
      {{"policy", run, "--unset", "keep"}, 2, "no setting 'keep'"},
      {{"record", run, "1", "val=low"}, 2, "'low' is not a number"},
      {{"list"}, 2, "DIR"},
      {{"lst", run}, 2, "lst"}};
  for (const auto& [words, status, cause] : cases) {
    const Outcome outcome = run_ckpt(words);
    CAPTURE(words, outcome.err);
    CHECK(outcome.status == status);
    CHECK(outcome.out.empty());
    CHECK(std::ranges::count(outcome.err, '\n') == 1);
    CHECK_THAT(outcome.err, ContainsSubstring(cause));
  }
  CHECK(contents_of(temp.path) == before);
}

TEST_CASE("policy --json has every setting") {
  const TempDir temp;
  train(temp.path, 1, {.every = 1});
  const auto policy = run_ckpt({"policy", temp.path, "--keep-spikes", "4", "--json"}).json();
  for (const Setting& setting : all_settings()) CHECK(policy.contains(setting.name));
  CHECK(policy.at("keep_spikes") == 4);
}

TEST_CASE("policy mends a refused setting by changing or removing it") {
  const std::string line = GENERATE("keep_within = \"1M\"", "keep-within = 2h  # mine");
  const TempDir temp;
  train(temp.path, 1, {.every = 1});
  const std::string before = "keep_last = 3\n" + line + "\n";
  write_text(temp / "ckpt.toml", before);
  const Outcome refusal = run_ckpt({"policy", temp.path, "--keep-last", "4"});
  CHECK(refusal.status == 2);
  CHECK_THAT(refusal.err, ContainsSubstring("line 2"));
  CHECK(read_text(temp / "ckpt.toml") == before);

  Retention expected{.keep_last = 3};
  SECTION("changed") {
    CHECK(run_ckpt({"policy", temp.path, "--keep-within", "30d"}).status == 0);
    expected.keep_within = std::chrono::days(30);
  }
  SECTION("removed") { CHECK(run_ckpt({"policy", temp.path, "--unset", "keep-within"}).status == 0); }
  CHECK(Store(temp.path).policy() == expected);
  CHECK_THAT(read_text(temp / "ckpt.toml"), ContainsSubstring("# " + line));
}

TEST_CASE("every command has help with examples") {
  for (const std::string command :
       {"list", "inspect", "verify", "prune", "rollback", "policy", "pin", "unpin", "record", "health"}) {
    CHECK_THAT(run_ckpt({"--help"}).out, ContainsSubstring(command));
    CHECK_THAT(run_ckpt({command, "--help"}).out, ContainsSubstring("Examples:\n  ckpt " + command));
  }
}

TEST_CASE("help shows what to type, and fits a terminal") {
  const auto [command, usage] =
      GENERATE(table<std::string, std::string>({{"", "ckpt COMMAND"},
                                                {"run", "ckpt run DIR [OPTIONS] -- COMMAND..."},
                                                {"fork", "ckpt fork DIR [REF] NEW"},
                                                {"rollback", "ckpt rollback DIR --undo"},
                                                {"export", "ckpt export DIR [REF] -o PATH"}}));
  const std::string help = run_shell("ckpt " + command + " --help").out;
  CHECK_THAT(help, ContainsSubstring(usage));

  // Examples are not wrapped, so that they can be pasted.
  std::istringstream lines(help.substr(0, help.find("Examples:")));
  for (std::string line; std::getline(lines, line);) CHECK(line.size() <= 80);
}

TEST_CASE("damage exits 3 and names the tensor, and names can't steer a terminal") {
  const TempDir temp;
  std::vector<float> weights(10);
  {
    Manager manager(temp.path, {.config = Map{{"note", "\x1b[2J"}}});
    manager.track("model", state_of(Map{{"\x1b]0;x\x07\xc2\x9b", view(weights)}}));
    manager.save({.step = 1}, {.metrics = {{"\x1b[31m", 1}}});
  }
  damage_data(temp / "step-00000001");
  for (const char* flags : {"inspect --tensors", "inspect --tensors --json", "inspect --stats", "verify",
                            "verify --json", "list --json"}) {
    const Outcome outcome = run_shell(std::string("ckpt ") + flags + " " + shell_word(temp.path));
    CHECK((outcome.out + outcome.err).find_first_of("\x1b\x07\x9b") == std::string::npos);
  }
  const Outcome outcome = run_ckpt({"verify", temp.path});
  CHECK(outcome.status == 3);
  CHECK_THAT(outcome.out, ContainsSubstring("the tensor model.\\x1b]0;x"));
}

TEST_CASE("from cron, each run is pruned by its own policy, silently, and past a bad one") {
  const TempDir temp;
  for (const char* name : {"root/a", "root/b bad", "root/deep/c", "root/no policy", "outside"})
    train(temp / name, 4, {.every = 1});
  write_text(temp / "root/a/ckpt.toml", "keep_last = 1\n");
  write_text(temp / "root/deep/c/ckpt.toml", "keep_last = 2\n");
  write_text(temp / "outside/ckpt.toml", "keep_last = 1\n");
  fs::remove(temp / "root/no policy/ckpt.toml");
  fs::create_directory_symlink(temp / "outside", temp / "root/link");
  const auto cron = [&] {
    return run_shell("env -i \"$(command -v ckpt)\" prune --recursive --quiet " + shell_word(temp / "root"));
  };

  write_text(temp / "root/b bad/ckpt.toml", "keep_lats = 1\n");
  const Outcome first = cron();
  CHECK(first.status == 1);
  CHECK_THAT(first.out + first.err, ContainsSubstring("b bad/ckpt.toml: line 1"));
  CHECK(live_steps(temp / "root/a") == Steps{4});
  CHECK(live_steps(temp / "root/deep/c") == Steps{3, 4});
  for (const char* name : {"root/b bad", "root/no policy", "outside"})
    CHECK(live_steps(temp / name).size() == 4);

  write_text(temp / "root/b bad/ckpt.toml", "keep_last = 1\n");
  const Outcome second = cron();
  CHECK(std::tuple(second.status, second.out, second.err) == std::tuple(0, "", ""));
  CHECK(live_steps(temp / "root/b bad") == Steps{4});
}

TEST_CASE("list --max-age exits 5 for a stalled run, and 0 for one that finished") {
  const TempDir temp;
  const auto status = [&](const char* age) { return run_ckpt({"list", temp.path, "--max-age", age}).status; };
  const auto three_hours_ago = [] { return system_time() - std::chrono::hours(3); };
  ToyTrainer trainer(Context{.directory = temp.path, .now = three_hours_ago}, {.every = 1, .async = false});
  CHECK(status("2h") == 5);
  trainer.train_to(1);
  CHECK(status("2h") == 5);
  CHECK(status("1d") == 0);
  trainer.manager.close();
  CHECK(status("2h") == 0);
  ToyTrainer(temp.path).resume();
  CHECK(status("2h") == 5);
}
