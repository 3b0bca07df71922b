#include <future>

#include "support/process.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

TEST_CASE("ranks share the writing of replicated state, keep their own, and one of them prunes") {
  const TempDir temp;
  MemoryJob job;
  train_ranks(job, 3, temp.path, 40,
              {.every = 1, .retention = {.keep_last = 2}, .async = GENERATE(true, false)});
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{39, 40});
  const CheckpointInfo info = Store(temp.path).verify("40").at(0);
  CHECK(info.status == Status::ok);
  CHECK(info.metadata->at == Progress{40, 0, 40, 480, 480, 3});
  CHECK(info.tensor_bytes == 3 * 4000 + 3 * 16);
  for (int rank = 0; rank < 3; ++rank) CHECK(fs::file_size(info.path / data_name(rank)) > 1000);
  CHECK(job.keys.size() < 20);
  check_ranks_resume_at(job, 3, temp.path, 40);
  CHECK(run_shell("python " TEST_SOURCE_DIR "/format/read_checkpoint.py " + shell_word(info.path)).status ==
        0);
}

TEST_CASE("a slow rank is named, leaves no partial checkpoint, and takes part in the next") {
  const TempDir temp;
  MemoryJob job;
  const bool is_late_to_begin = GENERATE(true, false);
  std::promise<void> timed_out;
  const std::shared_future<void> timeout = timed_out.get_future();
  job.on_call = [&](int rank, const std::string& key) {
    if (!is_late_to_begin && rank == 2 && key.find("/save/2/") != std::string::npos) timeout.wait();
  };
  Errors errors(3);
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, {.every = 1, .async = false, .rank_timeout_seconds = 2});
    trainer.resume();
    trainer.step();
    if (is_late_to_begin && trainer.rank == 2) timeout.wait();
    try {
      trainer.step();
    } catch (const Error& error) {
      if (error.code() == ErrorCode::rank_lost) errors[static_cast<std::size_t>(trainer.rank)] = error.what();
    }
    if (trainer.rank == 0) timed_out.set_value();
    trainer.step();
  });
  for (const std::string& error : errors)
    CHECK_THAT(error, ContainsSubstring("step 2 was not saved: rank 2 did not answer within 2 s"));
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{1, 3});
  check_ranks_resume_at(job, 3, temp.path, 3);
}

TEST_CASE("a rank that has left, or can't capture or write, fails the save on all at once") {
  SimulatedFileSystem disk;
  MemoryJob job;
  const int culprit = GENERATE(0, 1);
  const std::string fault = GENERATE("has left", "has no memory", "No space");
  disk.hook = [&](SimulatedFileSystem::Operation& it) {
    if (fault == "No space" && it.name == "write" && it.path.native().ends_with("2/" + data_name(culprit)))
      throw SystemError(ENOSPC, "write", it.path);
  };
  const Errors errors = job.run(3, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, context_on(disk), {.every = 1});
    Value extra;
    trainer.manager.track("extra", state_of(extra));
    trainer.step_to(1);
    if (trainer.rank == culprit && fault == "has left") throw std::runtime_error("it has left");
    if (trainer.rank == culprit && fault == "has no memory") extra = TensorView{.shape = {1}};
    trainer.step();
    trainer.manager.wait();
  });
  for (const std::string& error : errors) CHECK_THAT(error, ContainsSubstring(fault));
  CHECK(steps_of(store_on(disk).list(true)) == Steps{1});
}

TEST_CASE("a power cut at any moment of two ranks' saves leaves only whole checkpoints", "[exhaustive]") {
  SimulatedFileSystem disk;
  std::mt19937 random(7);
  std::atomic<std::int64_t> durable = 0;
  std::vector<std::pair<std::int64_t, std::unique_ptr<SimulatedFileSystem>>> cuts;
  disk.hook = [&](SimulatedFileSystem::Operation& it) {
    for (const double survival : {0.0, 0.5}) {
      if (it.changes) cuts.emplace_back(durable.load(), disk.after_power_cut(random, survival));
    }
  };
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, context_on(disk), orderly({.every = 1, .retention = {.keep_last = 1}}));
    while (trainer.at.step < 3) {
      trainer.step();
      durable = trainer.at.step;
    }
  });
  CHECK(cuts.size() > 100);
  for (const auto& [promised, after] : cuts) {
    run_ranks(job, 2, [&, least = promised, &survivor = *after](const RankPtr& ranks) {
      RankTrainer trainer(ranks, context_on(survivor), orderly());
      expect(trainer.resume() >= least);
      expect(trainer.at.step == 0 || trainer.is_whole());
      expect(trainer.warnings.text().find("damaged") == std::string::npos);
    });
    CHECK_FALSE(has_litter(*after));
  }
}

TEST_CASE("what a rank of an earlier start sends late is not taken for the new one's") {
  const TempDir temp;
  MemoryJob job;
  std::promise<void> go_on;
  std::promise<void> has_sent;
  std::promise<void> leader_gone;
  std::atomic<int> reports = 0;
  job.on_call = [&](int rank, const std::string& key) {
    if (rank == 1 && key.find("/save/1/") != std::string::npos && reports++ == 0) go_on.get_future().wait();
  };
  const Options options{.every = 1, .async = false, .rank_timeout_seconds = 1};
  const std::jthread first_start([&] {
    job.run(2, [&](const RankPtr& ranks) {
      // This tells of the rank's end, also if its step throws.
      struct Announcer {
        std::promise<void>& ended;
        ~Announcer() { ended.set_value(); }
      };
      const Announcer announcer{ranks->rank() == 0 ? leader_gone : has_sent};
      RankTrainer(ranks, temp.path, options).step();
    });
  });
  leader_gone.get_future().wait();
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path, options);
    trainer.resume();
    if (trainer.rank == 0) {
      trainer.step();
      return;
    }
    go_on.set_value();
    has_sent.get_future().wait();
  });
  CHECK_THAT(errors[0], ContainsSubstring("step 1 was not saved: rank 1"));
  CHECK(Store(temp.path).list(true).empty());
}

TEST_CASE("ranks that do not fit together are told why") {
  const TempDir temp;
  MemoryJob job;
  const auto errors_of = [&](const std::function<void(RankTrainer&)>& body, bool own_directory = false) {
    return job.run(2, [&](const RankPtr& ranks) {
      RankTrainer trainer(ranks, temp / std::to_string(own_directory ? ranks->rank() : 9),
                          {.rank_timeout_seconds = 1});
      body(trainer);
    });
  };
  Errors errors;
  std::string cause;
  SECTION("another directory") {
    errors = errors_of([](RankTrainer& it) { it.resume(); }, true);
    cause = "is not the directory that rank 0 has opened";
  }
  SECTION("other tensors") {
    errors = errors_of([](RankTrainer& it) {
      std::vector<float> stage(static_cast<std::size_t>(1 + it.rank));
      it.manager.track("stage", state_of(view(stage)));
      it.manager.close({.step = 1});
    });
    cause = "rank 1: 'stage' has other tensors than on rank 0; track it per rank";
  }
  SECTION("a Manager on one rank only") {
    errors = {errors_of([](RankTrainer& it) { it.rank == 0 && it.resume(); }).at(0)};
    cause = "rank 1 did not answer within 1 s, and is needed to open the run (every rank needs a Manager";
  }
  SECTION("other steps") {
    errors = {errors_of([](RankTrainer& it) { it.step_to(2 + it.rank), it.manager.close(); }).at(1)};
    cause = "rank 1 is at step 3 and rank 0 at step 2";
  }
  for (const std::string& error : errors) CHECK_THAT(error, ContainsSubstring(cause));
}

TEST_CASE("plain values that differ are kept per rank, and replicas that differ are warned of") {
  const TempDir temp;
  MemoryJob job;
  std::string warnings;
  for (const bool is_restart : {false, true}) {
    run_ranks(job, 2, [&](const RankPtr& ranks) {
      RankTrainer trainer(ranks, temp.path);
      const std::string own(5'000'000, static_cast<char>('a' + trainer.rank));  // more than one message
      std::string text = is_restart ? "" : own;
      trainer.manager.track("text", state_of(text));
      trainer.resume();
      expect(text == own);
      if (is_restart) return;
      trainer.step();
      trainer.more[1][0] += static_cast<float>(trainer.rank);
      trainer.manager.close();
      if (trainer.rank == 0) warnings = trainer.warnings.text();
    });
  }
  CHECK(
      warnings ==
      "'more' differs between ranks 0 and 1, and only one copy of each value is stored; track it per rank\n");
}

TEST_CASE("NaN or a NaN loss on any rank marks the checkpoint") {
  const TempDir temp;
  MemoryJob job;
  const bool in_loss = GENERATE(true, false);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    trainer.step();
    if (trainer.rank == 1 && !in_loss) trainer.buffer[1] = NAN;
    trainer.manager.save(trainer.at, {.loss = trainer.rank == 1 && in_loss ? NAN : 1});
    trainer.manager.close();
  });
  CHECK_FALSE(Store(temp.path).find("1").metadata->finite);
}
