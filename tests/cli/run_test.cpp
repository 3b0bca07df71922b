#include "support/process.hpp"
#include "support/stand_in_gpus.hpp"
#include "support/toy_trainer.hpp"

namespace {

// Runs `script` as the trainer, in `temp`, with the run's directory in temp/run.
Outcome supervise_script(const TempDir& temp, const std::string& flags, const std::string& script) {
  return run_shell("cd " + shell_word(temp.path) +
                   "; LD_LIBRARY_PATH=" STAND_IN_NVML_DIR " ckpt run run --backoff 0 " + flags +
                   " -- bash -c " + shell_word(script));
}

constexpr const char* log_events = R"(--on-event 'echo "$CKPT_EVENT $CKPT_ATTEMPT $CKPT_DETAIL" >>events' )";

}  // namespace

TEST_CASE("run restarts for as long as checkpoints come, and then suggests a rollback") {
  const TempDir temp;
  train(temp / "source", 1, {});
  const std::string script =
      "echo $CKPT_ATTEMPT >>starts; ((CKPT_ATTEMPT > 4)) || ckpt import source run --step $CKPT_ATTEMPT; "
      "exit 9";
  const Outcome stalled = supervise_script(temp, log_events, script);
  CHECK(stalled.status == 1);
  CHECK(read_text(temp / "starts") == "1\n2\n3\n4\n5\n6\n7\n");
  CHECK_THAT(
      read_text(temp / "events"),
      ContainsSubstring("crash 1 the command exited with 9\n") &&
          ContainsSubstring("gave-up 7 giving up: 3 starts brought no new checkpoint; they resume from " +
                            (temp / "run/step-00000004").native()) &&
          ContainsSubstring("`ckpt rollback " + (temp / "run").native() + " step-00000003`") &&
          !ContainsSubstring("good"));
  CHECK_THAT(read_text(temp / "run/events.jsonl"), ContainsSubstring("run: restart"));

  fs::remove(temp / "starts");
  CHECK(supervise_script(temp, "--max-restarts 1", "echo $CKPT_ATTEMPT >>starts; kill -SEGV $$").status == 1);
  CHECK(read_text(temp / "starts") == "1\n2\n");
  CHECK(supervise_script(temp, "", "((CKPT_ATTEMPT == 2))").status == 0);
}

TEST_CASE("run does not restart after success, preemption or a signal, which it passes on") {
  const TempDir temp;
  const auto [script, status] = GENERATE(
      std::pair<std::string, int>{"true", 0}, std::pair<std::string, int>{"exit 75", 75},
      std::pair<std::string, int>{R"(echo '{"event":"preempted"}' >>run/events.jsonl; exit 1)", 75},
      std::pair<std::string, int>{"trap 'exit 7' USR1; kill -USR1 $PPID; while :; do sleep 0.01; done", 7},
      std::pair<std::string, int>{"kill -TERM $PPID; exec sleep 100", 143});
  CHECK(supervise_script(temp, "", "echo $CKPT_ATTEMPT >>starts; " + script).status == status);
  CHECK(read_text(temp / "starts") == "1\n");
}

TEST_CASE("run names the last good checkpoint on a host that holds only a part of it") {
  const TempDir temp;
  const Outcome outcome = supervise_script(temp, "", "mkdir -p run/.parts/step-00000005; exit 75");
  CHECK(outcome.status == 75);
  CHECK_THAT(outcome.err, ContainsSubstring("the last good checkpoint is step-00000005"));
}

TEST_CASE("run ends what its command left, also in another session, and nothing else") {
  const TempDir temp;
  const Outcome outcome = run_shell(
      "cd " + shell_word(temp.path) +
      "; (sleep 100 & echo $! >stranger; exec ckpt run run --backoff 0 --on-event 'sleep 100 & echo $! "
      ">hook' -- "
      "bash -c '(setsid sleep 100 & echo $! >>left); ((CKPT_ATTEMPT == 2))'); "
      "for pid in $(cat left); do kill -0 $pid && exit 1; done; kill $(cat stranger) && kill $(cat hook)");
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.err, ContainsSubstring("ended 1 process that the command had left"));
}

TEST_CASE("run waits for GPU memory to come back to its baseline, names who holds it, and reports a leak") {
  const TempDir temp;
  StandInGpus gpus(2);
  const std::string file = std::getenv("STAND_IN_GPUS");
  for (const int extra : {3, 2, 1, 0}) {
    gpus.set(1, "memory", {(2LL + extra) << 30, 16LL << 30});
    gpus.set(1, "processes", {{getpid(), 1LL << 30}});
    fs::copy_file(file, temp / std::to_string(extra));
  }
  const std::string set = "set_gpus() { cp $1 new; mv new " + shell_word(file) + "; }; ";
  SECTION("it comes back") {
    const Outcome outcome = run_shell(
        "cd " + shell_word(temp.path) + "; " + set +
        "export -f set_gpus; LD_LIBRARY_PATH=" STAND_IN_NVML_DIR
        " ckpt run run --backoff 0 -- bash -c '((CKPT_ATTEMPT == 2)) && exec cmp 0 $STAND_IN_GPUS; set_gpus "
        "1; false' "
        "2>log & until grep -qs waiting log || ! kill -0 $!; do sleep 0.02; done; set_gpus 0; wait $!");
    CHECK(outcome.status == 0);
    CHECK_THAT(read_text(temp / "log"),
               ContainsSubstring("before the first start: GPU 0: 1.0 GiB, GPU 1: 2.0 GiB") &&
                   ContainsSubstring("after exit 1: GPU 0: 1.0 GiB, GPU 1: 3.0 GiB"));
  }
  SECTION("it stays, and grows") {
    supervise_script(temp, std::string(log_events) + "--reclaim-timeout 0.3 --reclaim-tolerance 1.5G",
                     set + "set_gpus $CKPT_ATTEMPT; false");
    CHECK_THAT(read_text(temp / "events"),
               !ContainsSubstring("held 1") && !ContainsSubstring("leak 1") &&
                   ContainsSubstring("held 2 GPU 1 is still 2.0 GiB over its baseline; held by " +
                                     std::to_string(getpid()) + " (ckpt-tests) with 1.0 GiB") &&
                   ContainsSubstring("leak 2 a leak: GPU 1 has kept more after each of the last 2 exits"));
  }
}

TEST_CASE("run does not wait for the page cache that Grace Hopper keeps in the GPU's memory") {
  const TempDir temp;
  StandInGpus gpus(1);
  gpus.set(0, "name", "NVIDIA GH200 480GB");
  gpus.set(0, "memory", {9LL << 30, 16LL << 30});
  const std::string file = std::getenv("STAND_IN_GPUS");
  fs::copy_file(file, temp / "cached");
  gpus.set(0, "memory", {1LL << 30, 16LL << 30});
  supervise_script(temp, std::string(log_events) + "--reclaim-timeout 0.1 --max-restarts 1",
                   "cp cached " + shell_word(file) + "; false");
  CHECK_THAT(read_text(temp / "events"), ContainsSubstring("crash 1") && !ContainsSubstring("held"));
}

TEST_CASE("run gives torchrun's workers time for a large save, unless the user has set that time") {
  const TempDir temp;
  const std::string command =
      "ckpt run " + shell_word(temp / "run") + " -- printenv TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
  CHECK(run_shell(command).out == "600\n");
  CHECK(run_shell("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=5 " + command).out == "5\n");
}

TEST_CASE("run passes words on as they are, and explains a bad command line") {
  const TempDir temp;
  const fs::path directory = temp / "$(touch hacked) it's";
  const Outcome words =
      run_ckpt({"run", directory, "--", "printf", "%s|", "[1,2]", "--help", "--", "", "a b"});
  CHECK(words.out == "[1,2]|--help|--||a b|");
  const Outcome hook = run_shell("cd " + shell_word(temp.path) + "; ckpt run " + shell_word(directory) +
                                 R"( --max-restarts 0 --on-event 'echo "$CKPT_DIR"' -- false)");
  CHECK_THAT(hook.out, ContainsSubstring(directory));
  CHECK_FALSE(fs::exists(temp / "hacked"));
  CHECK(run_ckpt({"run", directory}).status == 2);
  CHECK(run_ckpt({"run", directory, "python", "train.py"}).status == 2);
  CHECK(run_ckpt({"run", directory, "--backoff", "soon", "--", "true"}).status == 2);
  const Outcome missing = run_ckpt({"run", directory, "--", "no-such-trainer"});
  CHECK(missing.status == 1);
  CHECK_THAT(missing.err, ContainsSubstring("no-such-trainer: No such file"));
}
