// Every function of release 0.1.0's core, called with and without its optional arguments.
#include <ckpt/convert.hpp>
#include <ckpt/dtype.hpp>
#include <ckpt/error.hpp>
#include <ckpt/health.hpp>
#include <ckpt/manager.hpp>
#include <ckpt/metadata.hpp>
#include <ckpt/retention.hpp>
#include <ckpt/store.hpp>
#include <ckpt/value.hpp>
#include <random>

#include "support/basics.hpp"

namespace released_calls {
namespace {

using namespace ckpt;
using Weights = std::array<float, 2>;

TensorView view_on(Weights& weights) { return {weights.data(), DType::float32, {2}}; }

// Saves every tenth step. The weights are {step, -step}, and the loss stays high from `spike_at` on.
void train_run(const fs::path& directory, std::int64_t steps, std::int64_t spike_at = 1000) {
  Weights weights{};
  Manager manager(directory, {.every = 10,
                              .health = {.enabled = false},
                              .config = Map{{"width", 2}},
                              .log = [](LogLevel, std::string_view) {}});
  manager.track("model", state_of(Map{{"weights", view_on(weights)}}));
  for (Progress at = manager.resume(); at.step < steps;) {
    at.advance(4);
    weights = {static_cast<float>(at.step), -static_cast<float>(at.step)};
    manager.after_step(at, {.loss = at.step < spike_at ? 1.0 : 100.0});
  }
  manager.close();
}

TEST_CASE("0.1.0: a tree is built, read and compared") {
  Weights weights{};
  Map map{{"none", Value()}, {"flag", true},   {"count", 1U},
          {"rate", 0.5},     {"text", "adam"}, {7, std::string("seven")}};
  map.reserve(12);
  map.set("bytes", Bytes{std::byte{1}});
  map.set("list", List{1, 2});
  map.set("tuple", Tuple{{1, 2}});
  map.set("tagged", Tagged("set", Map()));
  map.set("live", view_on(weights));
  map.set("saved", SavedTensor{});
  const Value tree = map;

  CHECK(map.size() == 12);
  CHECK(map.end() - map.begin() == 12);
  CHECK(to_string(map.begin()->first) == "none");
  CHECK(map.find("absent") == nullptr);
  CHECK(map.at("none").is_none());
  CHECK(std::get<bool>(map.at("flag").node()));
  CHECK(map.at("count").as<std::int64_t>() == 1);
  CHECK(map.at("count").get_if<double>() == nullptr);
  CHECK(describe(map.at("rate")) == "0.5");
  CHECK(map.at(7) == Value("seven"));
  CHECK(map.at("tuple").as<Tuple>() == Tuple{{1, 2}});
  const auto& tagged = map.at("tagged").as<Tagged>();
  CHECK(tagged == Tagged(tagged.tag(), tagged.value()));
  CHECK(map.at("live").as<TensorView>() == view_on(weights));
  CHECK(map.at("live").as<TensorView>().whole_shape() == Shape{2});
  CHECK(map.at("saved").as<SavedTensor>() == SavedTensor{});
  CHECK(tree.as<Map>() == map);
  error_from(ErrorCode::mismatch, [&] { tree.as<List>(); });

  const Error error(ErrorCode::io, "the cause");
  const std::runtime_error& base = error;
  CHECK(base.what() == std::string("the cause"));
}

TEST_CASE("0.1.0: every kind of variable is tracked and restored") {
  struct Variables {
    Weights tensor{};
    Value tree;
    int count = 0;
    double rate = 0;
    bool flag = false;
    std::string text;
    std::vector<float> history;
    std::mt19937 engine;
    std::normal_distribution<double> noise;

    void track_in(Manager& manager) {
      manager.track("tensor", state_of(view_on(tensor)));
      manager.track("tree", state_of(tree), Scope::replicated);
      manager.track("count", state_of(count), Scope::per_rank);
      manager.track("rate", state_of(rate));
      manager.track("flag", state_of(flag));
      manager.track("text", state_of(text));
      manager.track("history", state_of(history));
      manager.track("engine", state_of(engine));
      manager.track("noise", state_of(noise));
    }
    bool operator==(const Variables&) const = default;
  };
  const TempDir temp;
  Variables saved{
      {1, 2}, List{3, 4}, 5, 0.5, true, "six", {7, 8}, std::mt19937(9), std::normal_distribution(1.0, 2.0)};
  Manager first(temp.path);
  saved.track_in(first);
  first.close(Progress{3});

  Variables restored;
  Manager second(temp.path);
  restored.track_in(second);
  CHECK(second.resume({.required = true, .init_from = {}, .only = {}, .skip = {}, .accept_unhealthy = false})
            .step == 3);
  CHECK(restored == saved);
}

TEST_CASE("0.1.0: a training loop makes every call of the Manager") {
  const TempDir temp;
  Weights weights{};
  Manager opened(temp / "run", {.every = 2,
                                .retention = {.keep_last = 9},
                                .health = {.enabled = false},
                                .micro_batch_size = 2,
                                .config = "tiny",
                                .overlap = true});
  Manager moved(std::move(opened));
  Manager manager(temp / "other");
  manager = std::move(moved);
  manager.track("weights", state_of(view_on(weights)));
  CHECK(manager.stored_config().is_none());
  Progress at = manager.resume();
  CHECK(at == Progress{});

  manager.start_epoch(at);
  CHECK(manager.micro_batch_size() == 2);
  const double loss = manager.run_micro_batches(
      at, 4, [](const MicroBatch& part) { return static_cast<double>(part.begin); });
  CHECK(loss == 1);
  manager.before_update();
  at.advance();
  CHECK_FALSE(manager.after_step(at).saved);
  at.advance(4, 2);
  const Advice advice = manager.after_step(at, {.loss = {},
                                                .learning_rate = 0.1,
                                                .grad_norm = 2,
                                                .metrics = {{"tokens", 8}},
                                                .complete = [](StepInfo& info) { info.loss = 0.25; }});
  CHECK((advice.saved && !advice.stop));
  const auto [stop, saved, micro_batch_size] = advice;
  CHECK((saved && !stop && micro_batch_size == advice.micro_batch_size));
  manager.before_update();
  manager.record(at, {{"score", 3}});
  at.advance(4);
  manager.save(at);
  at.advance(4);
  manager.save(at, {.major = true, .loss = 0.5, .metrics = {{"score", 4}}});
  manager.wait();
  at.advance(4);
  at.next_epoch();
  manager.close(at);

  const Store store(temp / "run");
  CHECK(steps_of(store.list()) == Steps{2, 3, 4, 5});
  CHECK(store.find("2").metadata->loss == 0.25);
  CHECK(store.find("2").metadata->metrics.at("score") == 3);
  CHECK(store.find("4").metadata->kind == Kind::major);
  CHECK(store.find("5").metadata->at == Progress{.step = 5, .epoch = 1, .samples = 16});
  CHECK(Manager(temp / "run").stored_config() == Value("tiny"));
}

TEST_CASE("0.1.0: the batch size is tuned") {
  const TempDir temp;
  Manager manager(temp.path, {.health = {.enabled = false}, .log = [](LogLevel, std::string_view) {}});
  const auto step = [](std::int64_t size) {
    if (size > 1) throw std::bad_alloc();
  };
  CHECK(manager.tune_batch_size(step) == 1);
  CHECK(manager.tune_batch_size(step, {.max_size = 8, .again = true}) == 1);
}

TEST_CASE("0.1.0: a Store reads checkpoints") {
  const TempDir temp;
  train_run(temp.path, 20);
  const Store store(temp.path, Logger(), "");
  CHECK(fs::equivalent(store.directory(), temp.path));
  CHECK(steps_of(store.list(true)) == Steps{10, 20});
  CHECK(store.status().finished);
  CHECK(store.open().info().id == "step-00000020");

  const Checkpoint checkpoint = store.open("10");
  CHECK(checkpoint.config() == Value(Map{{"width", 2}}));
  const Value weights = checkpoint.state().at("model").as<Map>().at("weights");
  CHECK(*static_cast<const float*>(checkpoint.load(weights).as<TensorView>().data) == 10);
  const auto& saved = weights.as<SavedTensor>();
  Weights alone{}, in_parallel{};
  checkpoint.read_into(saved, view_on(alone));
  checkpoint.read_into({{saved, view_on(in_parallel)}});
  CHECK(alone == Weights{10, -10});
  CHECK(in_parallel == alone);
  CHECK(checkpoint.stats(saved).value().min == -10);
}

TEST_CASE("0.1.0: a Store changes a run") {
  const TempDir temp;
  train_run(temp.path, 100, 75);
  Store store(temp.path);
  CHECK(store.verify().size() == 10);
  CHECK(store.verify("10").at(0).status == Status::ok);
  CHECK(store.pin("10").pinned);
  CHECK_FALSE(store.unpin("10").pinned);
  CHECK(store.record("10", {{"score", 1}}).metadata->metrics == Metrics{{"score", 1}});

  CHECK(store.rollback("90", true).latest.step == 90);
  CHECK(steps_of(store.rollback("90").abandoned) == Steps{100});
  CHECK(store.undo_rollback(true).latest.step == 100);
  CHECK(steps_of(store.undo_rollback().revived) == Steps{100});
  CHECK(store.rollback_before_spike(true).latest.step == 70);
  CHECK(store.rollback_before_spike().latest.step == 70);

  CHECK(store.set_policy({.keep_best = 1}) == Retention{.keep_best = 1});
  CHECK(store.set_policy({.keep_last = 2}, {"keep_best"}) == Retention{.keep_last = 2});
  CHECK(store.policy() == Retention{.keep_last = 2});
  CHECK(store.prune({.overrides = {.keep_last = 1}, .dry_run = true}).decisions.size() == 10);
  CHECK(store.prune().freed_bytes > 0);
  CHECK(steps_of(store.list()) == Steps{60, 70});
}

TEST_CASE("0.1.0: checkpoints are exported, imported and compared") {
  const TempDir temp;
  train_run(temp / "run", 20);
  const Checkpoint first = Store(temp / "run").open("10");
  const Checkpoint second = Store(temp / "run").open("20");
  std::uint64_t done = 0;
  const ProgressReport progress = [&](std::uint64_t bytes, std::uint64_t /*total*/) { done = bytes; };

  const std::uint64_t size = export_checkpoint(first, temp / "first.pt");
  CHECK(size == fs::file_size(temp / "first.pt"));
  export_checkpoint(
      second, temp / "second.safetensors",
      {.only = {"model"}, .dtype = DType::float16, .force = true, .log = {}, .progress = progress});
  CHECK(done > 0);

  CHECK(import_checkpoint(Store(temp / "first.pt").open(), temp / "imported").step == 10);
  const CheckpointInfo info =
      import_checkpoint(first, temp / "imported",
                        {.step = 30,
                         .major = true,
                         .parts = {{"average", Store(temp / "second.safetensors").open()}},
                         .log = {},
                         .progress = progress});
  CHECK(Store(info.path).open().state().find("average") != nullptr);

  CHECK(diff(first, first).empty());
  const std::vector<Difference> differences = diff(first, second, {.only = {"model"}, .progress = progress});
  REQUIRE(differences.size() == 1);
  CHECK(differences[0].name == "model.weights");
  CHECK(differences[0].largest_change == 10);
}

TEST_CASE("0.1.0: the machine's health is read") {
  const TempDir temp;
  const HealthReport report = read_health(temp.path);
  CHECK(report.host.disk_free > 0U);
  CHECK(read_health().host.memory_total == report.host.memory_total);
  CHECK_FALSE(report.summary().empty());
}

}  // namespace
}  // namespace released_calls
