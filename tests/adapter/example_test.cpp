#include "adapter/support.hpp"
// This header must follow LibTorch's.
#include "examples/train_lm/model.hpp"
#include "support/memory_cgroup.hpp"

TEST_CASE("the demo is killed and resumes bit for bit, and shows a rewind", "[slow]") {
  const Outcome outcome = run_shell(with_fixed_text(TEST_SOURCE_DIR "/../examples/demo.sh"));
  INFO(outcome.err);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out, ContainsSubstring("bit-identical") && ContainsSubstring("rewound"));
}

TEST_CASE("the SLURM script's signal reaches the trainer, which saves, exits 75 and is requeued") {
  const TempDir temp;
  // SLURM sends its warning to the batch shell alone. A script stands in for scontrol.
  write_text(temp / "bin/scontrol", "#!/bin/sh\necho \"$@\" >scontrol.log\n");
  fs::permissions(temp / "bin/scontrol", fs::perms::owner_all);
  const std::string signal = GENERATE("USR1", "TERM");
  const Outcome stopped =
      run_shell(with_fixed_text("cd " + shell_word(temp.path)) +
                "; PATH=$PWD/bin:$PATH SLURM_JOB_ID=42 bash " TEST_SOURCE_DIR
                "/../examples/train.sbatch >log & "
                "until grep -qs '^step 3 ' log || ! kill -0 $!; do sleep 0.05; done; kill -" +
                signal + " $!; wait $!");
  INFO(stopped.err);
  CHECK(stopped.status == 75);
  CHECK(read_text(temp / "scontrol.log") == (signal == "USR1" ? "requeue 42\n" : ""));
  const std::int64_t last = losses_in(read_text(temp / "log")).rbegin()->first;
  CHECK(emergency_steps(temp / "runs/lm") == Steps{last});

  const std::string steps = "--steps " + std::to_string(last + 5);
  const auto resumed = losses_in(run_shell(train_lm(temp / "runs/lm", steps)).out);
  CHECK(resumed.size() == 5);
  CHECK(std::ranges::includes(losses_in(run_shell(train_lm(temp / "unbroken", steps)).out), resumed));
  CHECK(stored_state(temp / "runs/lm") == stored_state(temp / "unbroken"));
}

TEST_CASE("when the kernel kills a leaking trainer, an emergency checkpoint is at most 10 steps old",
          "[slow]") {
  const std::string leak = GENERATE("0.5", "2", "9", "40");
  const MemoryCgroup cgroup(leak == "0.5" ? 260 : 500);
  const TempDir temp;
  const Outcome killed =
      run_shell("(echo $BASHPID >" + shell_word(cgroup.path / "cgroup.procs") + "; exec " +
                train_lm(temp.path, "--steps 5000 --every 1000 --keep-last 2 --leak-mib " + leak) + ")");
  CAPTURE(leak, killed.err);
  REQUIRE(killed.status == 137);
  const auto losses = losses_in(killed.out);
  const Steps snapshots = emergency_steps(temp.path);
  REQUIRE(snapshots.size() == 2);
  const std::int64_t last = losses.rbegin()->first;
  CHECK(last - snapshots.back() <= 10);

  const auto resumed = losses_in(run_shell(train_lm(temp.path, "--steps " + std::to_string(last + 1))).out);
  REQUIRE_FALSE(resumed.empty());
  CHECK(resumed.begin()->first == snapshots.back() + 1);
  if (last > snapshots.back()) CHECK(resumed.begin()->second == losses.at(snapshots.back() + 1));
}

TEST_CASE("ckpt run carries a leaking trainer to its last step through the kernel's kills") {
  const MemoryCgroup cgroup(400);
  const TempDir temp;
  const Outcome outcome = run_shell("(echo $BASHPID >" + shell_word(cgroup.path / "cgroup.procs") +
                                    "; exec ckpt run --backoff 0 " + shell_word(temp.path) + " -- " +
                                    train_lm(temp.path, "--steps 90 --every 1000 --leak-mib 12") + ")");
  INFO(outcome.err);
  CHECK(outcome.status == 0);
  CHECK(losses_in(outcome.out).size() == 90);
  CHECK_THAT(outcome.err, ContainsSubstring("ran out of memory and was killed by signal 9") &&
                              ContainsSubstring("going on with micro-batches of 4"));
  CHECK(ckpt::Store(temp.path).status().finished);
}

TEST_CASE("under torchrun, the example is preempted and resumes bit for bit", "[slow]") {
  const TempDir temp;
  const std::string ranks = GENERATE("2", "3");
  const auto job = [&](const char* name, const std::string& flags) {
    return "torchrun --standalone --no-python --nproc-per-node " + ranks + " " +
           train_lm(temp / name, flags + " --batch-size 4");
  };
  // torchrun exits with 1 here, and only the store's events tell of the preemption.
  const Outcome stopped =
      run_shell("cd " + shell_word(temp.path) + "; ckpt run broken -- " + job("broken", "--steps 9999") +
                " >log & until grep -qs '^step 3 ' log || ! kill -0 $!; do sleep 0.02; done; "
                "kill -USR1 $!; wait $!");
  INFO(stopped.err);
  REQUIRE(stopped.status == 75);
  const std::int64_t last = losses_in(read_text(temp / "log")).rbegin()->first;
  CHECK(ckpt::Store(temp / "broken").find("latest").step == last);

  const std::string steps = "--steps " + std::to_string(last + 60);
  const auto resumed = losses_in(run_shell(job("broken", steps)).out);
  CHECK(resumed.size() == 60);
  CHECK(std::ranges::includes(losses_in(run_shell(job("unbroken", steps)).out), resumed));
  CHECK(run_ckpt({"diff", temp / "broken", temp / "unbroken"}).status == 0);
  CHECK(ckpt::Store(temp / "broken").find("latest").metadata->at.world_size == std::stoi(ranks));
}

TEST_CASE("tuning leaves the example's weights, optimizer and generators as they were") {
  const TempDir temp;
  for (const char* name : {"plain", "tuned"}) run_shell(train_lm(temp / name, "--steps 3"));
  // With batches of one row, the size that it finds can't change the sums.
  const std::string flags = "--steps 6 --batch-size 1";
  const Outcome tuned = run_shell(train_lm(temp / "tuned", flags + " --tune"));
  CHECK(tuned.out == run_shell(train_lm(temp / "plain", flags)).out);
  CHECK(stored_state(temp / "tuned") == stored_state(temp / "plain"));
  CHECK_THAT(read_text(temp / "tuned/events.jsonl"), ContainsSubstring("tuned"));
}

TEST_CASE("without --data, the example finds a text to train on") {
  const TempDir temp;
  const Outcome outcome = run_shell("ckpt-train-lm --steps 1 --dir " + shell_word(temp.path));
  INFO(outcome.err);
  CHECK(outcome.status == 0);
  CHECK(live_steps(temp.path) == Steps{1});
}

TEST_CASE("a second trainer on the same store exits 4") {
  const TempDir temp;
  const ckpt::Manager first(temp.path);
  const Outcome second = run_shell(train_lm(temp.path, "--steps 1"));
  CHECK(second.status == 4);
  CHECK_THAT(second.err, ContainsSubstring("pid " + std::to_string(getpid())));
}

// This test is hidden: test_example.py runs it, and compares what it saves with what Python had saved.
TEST_CASE("the example's state is restored from one run and saved to another", "[.resave]") {
  const char* from = std::getenv("RESAVE_FROM");
  const char* to = std::getenv("RESAVE_TO");
  REQUIRE((from && to));
  Transformer model({});
  torch::optim::AdamW optimizer(model.parameters(), 1.0);
  ckpt::Manager source(from);
  ckpt::Manager target(to);
  for (ckpt::Manager* manager : {&source, &target}) {
    manager->track("model", ckpt::state_of(model));
    manager->track("optimizer", ckpt::state_of(optimizer, model));
  }
  target.close(source.resume({.required = true}));
}

TEST_CASE("the example's overlapped checkpoints are those of the default mode") {
  const TempDir temp;
  REQUIRE(run_shell(train_lm(temp / "default", "--steps 6 --every 2")).status == 0);
  REQUIRE(run_shell(train_lm(temp / "overlapped", "--steps 6 --every 2 --overlap")).status == 0);
  CHECK(run_ckpt({"diff", temp / "default/step-00000004", temp / "overlapped/step-00000004"}).status == 0);
}

TEST_CASE("after a real divergence, the example goes on from before it as if it had never happened") {
  const TempDir temp;
  const Outcome diverged =
      run_shell(train_lm(temp / "run", "--steps 110 --every 10 --keep-last 2 --diverge-at 65"));
  CHECK_THAT(diverged.err, ContainsSubstring("at step 66 the loss went from about"));
  CHECK(run_ckpt({"rollback", temp / "run", "--before-spike", "--json"}).json()["latest"]["step"] == 60);
  const auto resumed = losses_in(run_shell(train_lm(temp / "run", "--steps 70")).out);
  CHECK(resumed.at(65) == losses_in(diverged.out).at(65));
  CHECK(resumed.at(70) != losses_in(diverged.out).at(70));
}
