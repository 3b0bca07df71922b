#include <atomic>
#include <barrier>
#include <cstring>
#include <thread>

#include "base/names.hpp"
#include "base/scope_exit.hpp"
#include "support/rank_trainer.hpp"

namespace {

// This trainer's weights change only in the update, and its buffer changes in every forward pass.
struct OverlappedTrainer {
  explicit OverlappedTrainer(const fs::path& directory, Options options = {.every = 1, .overlap = true},
                             Scope scope = Scope::replicated)
      : manager(directory, quiet(std::move(options))) {
    TensorView steady = view(weights);
    steady.steady = true;
    manager.track("model", state_of(Map{{"weights", steady}, {"buffer", view(buffer)}}), scope);
    at = manager.resume();
  }

  Options quiet(Options options) {
    options.health.enabled = false;
    options.log = warnings.logger();
    return options;
  }

  void update() {
    at.advance();
    std::ranges::fill(weights, static_cast<float>(at.step));
  }

  void step() {
    ++buffer[0];
    manager.before_update();
    update();
    manager.after_step(at);
  }

  Warnings warnings;
  std::vector<float> weights = std::vector<float>(1'000'000);
  std::vector<float> buffer{0};
  Manager manager;
  Progress at;
};

// A user's own device and state. It counts the calls that come from another thread than its maker's.
struct ThreadBound final : Device, Stateful, std::enable_shared_from_this<ThreadBound> {
  explicit ThreadBound(bool on_device) : is_on_device(on_device) {}

  void note_call() { foreign_calls += std::this_thread::get_id() != thread ? 1 : 0; }

  std::string name() const override { return "own"; }
  void synchronize() override { note_call(); }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    note_call();
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }

  Value capture() override {
    TensorView steady = view(weights);
    steady.steady = true;
    if (is_on_device) steady.device = shared_from_this();
    return steady;
  }
  void check(const Value& /*saved*/, Check& /*check*/) override {}
  void restore(const Value& /*saved*/, Loader& /*loader*/) override {}
  std::function<std::optional<std::string>()> watch() override {
    if (is_on_device) return {};
    return [this] {
      note_call();
      return std::nullopt;
    };
  }

  bool is_on_device;
  std::thread::id thread = std::this_thread::get_id();
  std::atomic<int> foreign_calls = 0;
  std::vector<float> weights = std::vector<float>(1000);
};

bool holds_its_step(const fs::path& directory, std::int64_t step) {
  const Checkpoint checkpoint = Store(directory).open(std::to_string(step));
  const Map model = checkpoint.load(checkpoint.state().at("model")).as<Map>();
  return std::ranges::all_of(model, [&](const Map::Entry& it) {
    const auto& tensor = it.second.as<TensorView>();
    const std::span numbers(static_cast<const float*>(tensor.data),
                            static_cast<std::size_t>(tensor.shape[0]));
    return std::ranges::count(numbers, static_cast<float>(step)) == tensor.shape[0];
  });
}

void wait_until(const std::function<bool()>& holds) {
  for (int tries = 0; !holds(); ++tries) {
    expect(tries < 6000);
    sleep_seconds(0.01);
  }
}

// The file appears only once that rank's copy has ended.
void wait_for_data_file(const fs::path& directory, std::int64_t step, int rank) {
  wait_until([&] { return fs::exists(directory / folder_name(step, 1) / data_name(rank)); });
}

}  // namespace

TEST_CASE("overlapped saves hold exactly their step, also the one that a destructor ends") {
  const TempDir temp;
  {
    OverlappedTrainer trainer(temp.path);
    while (trainer.at.step < 6) trainer.step();
    ++trainer.buffer[0];
    CHECK(trainer.warnings.text().empty());
  }
  REQUIRE(live_steps(temp.path) == Steps{1, 2, 3, 4, 5, 6});
  for (const std::int64_t step : live_steps(temp.path)) CHECK(holds_its_step(temp.path, step));
}

TEST_CASE("a step that skips before_update fails that save, whichever call comes next", "[racy]") {
  const std::string next = GENERATE("after_step", "save", "record", "close");
  const TempDir temp;
  OverlappedTrainer trainer(temp.path);
  trainer.step();
  ++trainer.buffer[0];
  trainer.update();
  Manager& manager = trainer.manager;
  CHECK_THAT(error_from(ErrorCode::invalid_state,
                        [&] {
                          if (next == "after_step") manager.after_step(trainer.at);
                          if (next == "save") manager.save(trainer.at);
                          if (next == "record") manager.record(trainer.at, {{"score", 1}});
                          if (next == "close") manager.close(trainer.at);
                        }),
             ContainsSubstring("step 1 was not saved: the next step did not call before_update()"));
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{2});
  CHECK(holds_its_step(temp.path, 2));
}

TEST_CASE("once steps leave out before_update, saves copy at once and say so") {
  const TempDir temp;
  OverlappedTrainer trainer(temp.path, {.every = 3, .overlap = true});
  while (trainer.at.step < 10) {
    ++trainer.buffer[0];
    trainer.update();
    trainer.manager.after_step(trainer.at);
  }
  trainer.manager.wait();
  for (const std::int64_t step : {3, 6, 9}) CHECK(holds_its_step(temp.path, step));
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("saves copy at once"));
}

TEST_CASE("a steady tensor that changes too early is named, and that save is not committed", "[racy]") {
  const TempDir temp;
  OverlappedTrainer trainer(temp.path);
  trainer.step();
  // These are the tensor's ends, and the start of a chunk in its middle.
  trainer.weights.at(GENERATE(0U, 1U << 19, 999'999U)) = -1;
  CHECK_THAT(error_from(ErrorCode::invalid_state, [&] { trainer.step(); }),
             ContainsSubstring("model.weights changed"));
  CHECK(live_steps(temp.path) == Steps{2});
}

TEST_CASE("with overlap, save() and a save that is streamed still let the state change at once") {
  const bool is_streamed = GENERATE(false, true);
  const TempDir temp;
  OverlappedTrainer trainer(temp.path, is_streamed
                                           ? Options{.every = 1, .overlap = true, .max_staging_bytes = 0}
                                           : Options{.overlap = true});
  trainer.step();
  if (!is_streamed) trainer.manager.save(trainer.at);
  trainer.update();
  trainer.manager.wait();
  CHECK(holds_its_step(temp.path, 1));
}

TEST_CASE("an overlapped save is written before before_update, and committed only after it") {
  const TempDir temp;
  OverlappedTrainer trainer(temp.path);
  trainer.step();
  wait_for_data_file(temp.path, 1, 0);
  Store(temp.path).prune();
  CHECK(live_steps(temp.path).empty());
  trainer.manager.before_update();
  trainer.manager.wait();
  CHECK(holds_its_step(temp.path, 1));
}

TEST_CASE("with overlap, one rank may call the Manager while the others are in a collective") {
  const std::string call =
      GENERATE("record", "record twice", "record on a past step", "wait", "stored_config", "record and wait",
               "wait on rank 1", "close", "destructor");
  CAPTURE(call);
  const bool is_last = call == "close" || call == "destructor";
  const TempDir temp, other;
  MemoryJob job;
  std::barrier collective(3);
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    const Retention retention{.keep_last = 2, .keep_best = 1, .best_metric = "score"};
    OverlappedTrainer trainer(
        temp.path, RankTrainer::with(ranks, {.every = 1, .retention = retention, .overlap = true}));
    const ScopeExit leave([&] { collective.arrive_and_drop(); });
    Manager& manager = trainer.manager;
    while (trainer.at.step < 2) trainer.step();
    if (ranks->rank() == (call == "wait on rank 1" ? 1 : 0)) {
      if (call == "record twice") manager.record(trainer.at, {{"other", 1}});
      if (call.starts_with("record"))
        manager.record(call == "record on a past step" ? Progress{.step = 1} : trainer.at, {{"score", 0.5}});
      if (call.find("wait") != std::string::npos) manager.wait();
      if (call == "stored_config") manager.stored_config();
      if (call == "close") manager.close();
      if (call == "destructor") manager = Manager(other.path);
      // A call that waits finds the save durable, and record() leaves the commit to the other ranks'
      // trainers.
      const bool has_waited = !call.starts_with("record") || call == "record and wait";
      expect(live_steps(temp.path).back() == (has_waited ? 2 : 1));
      Store(temp.path).prune();
    }
    collective.arrive_and_wait();
    while (!is_last && trainer.at.step < 5) trainer.step();
    if (call != "destructor") manager.close();
    expect(trainer.warnings.text().find("only logged") == std::string::npos);
  });
  for (const std::int64_t step : live_steps(temp.path)) CHECK(holds_its_step(temp.path, step));
  CHECK(live_steps(temp.path).back() == (is_last ? 2 : 5));
  if (!call.starts_with("record")) return;
  const CheckpointInfo best = Store(temp.path).find("best");
  CHECK(best.step == (call == "record on a past step" ? 1 : 2));
  CHECK(best.metadata->metrics.contains("other") == (call == "record twice"));
  CHECK_FALSE(best.metadata->first_rank_only);
}

TEST_CASE("a user's Device and Stateful are called only on the training thread, also while rank 0 waits") {
  const bool on_device = GENERATE(false, true);
  const TempDir temp;
  MemoryJob job;
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    const auto own = std::make_shared<ThreadBound>(on_device);
    Manager manager(temp.path,
                    RankTrainer::with(ranks, {.every = 1, .health = {.enabled = false}, .overlap = true}));
    manager.track("own", own);
    Progress at = manager.resume();
    manager.before_update();
    at.advance();
    manager.after_step(at);
    if (ranks->rank() == 1) sleep_seconds(0.3);  // Its writing thread sees meanwhile that rank 0 waits.
    manager.wait();
    expect(own->foreign_calls == 0);
  });
  CHECK(live_steps(temp.path) == Steps{1});
}

TEST_CASE("a rank that has no room to overlap does not wait for the others' before_update") {
  const int streaming_rank = GENERATE(0, 1);
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    Options options{.every = 1, .overlap = true};
    if (ranks->rank() == streaming_rank) options.max_staging_bytes = 0;
    OverlappedTrainer trainer(temp.path, RankTrainer::with(ranks, options), Scope::per_rank);
    const ScopeExit leave([&] { collective.arrive_and_drop(); });
    while (trainer.at.step < 3) {
      collective.arrive_and_wait();
      trainer.step();
    }
    trainer.manager.close();
  });
  REQUIRE(live_steps(temp.path) == Steps{1, 2, 3});
  for (const std::int64_t step : live_steps(temp.path)) CHECK(holds_its_step(temp.path, step));
}

TEST_CASE("an overlapped save outlasts the timeout while rank 0 works alone after its record", "[slow]") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  run_ranks(job, 2, [&](const RankPtr& ranks) {
    OverlappedTrainer trainer(
        temp.path, RankTrainer::with(ranks, {.every = 1, .overlap = true, .rank_timeout_seconds = 6}));
    const ScopeExit leave([&] { collective.arrive_and_drop(); });
    trainer.step();
    if (ranks->rank() == 0) {
      trainer.manager.record(trainer.at, {{"score", 0.5}});
      wait_until([&] { return !live_steps(temp.path).empty(); });
    }
    collective.arrive_and_wait();
    trainer.manager.close();
  });
  CHECK(Store(temp.path).find("1").metadata->metrics.contains("score"));
}

TEST_CASE("an early change on a follower is never committed, whether rank 0 records or waits", "[racy]") {
  const std::string call = GENERATE("record", "wait");
  const bool is_last_element = call == "record" || GENERATE(false, true);
  CAPTURE(call, is_last_element);
  constexpr std::size_t unsampled = 1000;
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  std::string warnings;
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    OverlappedTrainer trainer(temp.path, RankTrainer::with(ranks, {.every = 1, .overlap = true}),
                              Scope::per_rank);
    const ScopeExit leave([&] {
      collective.arrive_and_drop();
      if (ranks->rank() == 0) warnings = trainer.warnings.text();
    });
    trainer.step();
    if (ranks->rank() == 1) {
      wait_for_data_file(temp.path, 1, 1);
      (is_last_element ? trainer.weights.back() : trainer.weights.at(unsampled)) = -1;
    }
    collective.arrive_and_wait();
    if (ranks->rank() == 0 && call == "record") trainer.manager.record(trainer.at, {{"score", 0.5}});
    if (ranks->rank() == 0 && call == "wait") trainer.manager.wait();
    collective.arrive_and_wait();
    if (call == "record") trainer.step();
    trainer.manager.wait();
  });
  for (const std::string& error : errors)
    CHECK_THAT(error, ContainsSubstring("step 1 was not saved: rank 1: model.weights changed"));
  CHECK(steps_of(Store(temp.path).list(true)) == (call == "record" ? Steps{2} : Steps{}));
  if (call == "record")
    CHECK_THAT(warnings, ContainsSubstring("only logged step 1, with no checkpoint: score=0.5"));
}

TEST_CASE("a follower that leaves out before_update fails the save that rank 0 has recorded on", "[racy]") {
  const TempDir temp;
  MemoryJob job;
  std::barrier collective(2);
  const Errors errors = job.run(2, [&](const RankPtr& ranks) {
    OverlappedTrainer trainer(temp.path, RankTrainer::with(ranks, {.every = 1, .overlap = true}));
    trainer.step();
    if (ranks->rank() == 0) {
      trainer.manager.record(trainer.at, {{"score", 0.5}});
      trainer.manager.before_update();
    }
    collective.arrive_and_wait();
    ++trainer.buffer[0];
    trainer.update();
    trainer.manager.after_step(trainer.at);
  });
  for (const std::string& error : errors)
    CHECK_THAT(error, ContainsSubstring("rank 1: the next step did not call before_update()"));
  CHECK(steps_of(Store(temp.path).list(true)) == Steps{2});
}
