#include <cmath>
#include <random>

#include "events/events.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

namespace {

Steps spikes_in(const std::function<double(std::int64_t)>& loss_at, std::int64_t steps = 2000) {
  SpikeRule rule;
  Steps found;
  for (std::int64_t step = 1; step <= steps; ++step) {
    const auto news = rule.observe(step, loss_at(step));
    if (news && (found.empty() || found.back() != news->spike.step)) found.push_back(news->spike.step);
  }
  return found;
}

void train_with_losses(Context context, std::int64_t steps,
                       const std::function<double(std::int64_t)>& loss_at,
                       const Options& options = {.every = 10, .retention = {.keep_last = 2}}) {
  ToyTrainer trainer(std::move(context), options);
  for (trainer.resume(); trainer.at.step < steps;) {
    trainer.take_step();
    trainer.manager.after_step(trainer.at, {.loss = loss_at(trainer.at.step)});
  }
  trainer.manager.close();
}

double diverges_at_61(std::int64_t step) { return step < 61 ? 2 : step < 90 ? 9 : step < 130 ? 900 : NAN; }

}  // namespace

TEST_CASE("ordinary noise trips nothing in 20,000 steps") {
  std::mt19937 random(7);
  const auto normal = [&] { return std::normal_distribution<double>()(random); };
  const auto trend = [](std::int64_t step) { return 2 + 50 / std::sqrt(static_cast<double>(step)); };
  const std::map<std::string, std::function<double(std::int64_t)>> curves{
      {"smooth", trend},
      {"3%", [&](auto step) { return trend(step) * (1 + 0.03 * normal()); }},
      {"20%", [&](auto step) { return trend(step) * (1 + 0.2 * normal()); }},
      {"a long tail", [&](auto step) { return trend(step) * std::exp(normal()); }},
      {"negative", [&](auto step) { return trend(step) - 100 + normal(); }},
      {"around zero", [&](auto) { return normal(); }},
      {"mostly zero", [&](auto) { return std::max(normal() - 2, 0.0); }},
      {"waves",
       [&](auto step) { return 3 + 0.3 * std::sin(static_cast<double>(step) / 40) + 0.02 * normal(); }},
      {"a drop at each epoch",
       [&](auto step) { return 4 * std::pow(0.8, step / 500) * (1 + 0.02 * normal()); }}};
  for (const auto& [name, curve] : curves) {
    INFO(name);
    CHECK(spikes_in(curve, 20'000).empty());
  }
}

TEST_CASE("a spike is found at its first step, once, and a NaN disables nothing") {
  std::mt19937 random(7);
  const double sign = GENERATE(1.0, -1.0);
  const auto with = [&](const std::function<double(std::int64_t)>& extra) {
    return spikes_in([&](auto step) {
      return 3 * sign + 0.03 * std::normal_distribution<double>()(random) + extra(step);
    });
  };
  CHECK(with([](auto step) { return step == 500 ? 10 : 0; }) == Steps{500});
  CHECK(with([](auto step) { return step >= 500 && step < 510 ? 0.6 : 0; }) == Steps{500});
  CHECK(with([](auto step) {
          return step < 500 ? 0 : step < 700 ? std::exp(step - 500.0) : NAN;
        }) == Steps{500});
  CHECK(with([](auto step) {
          return step == 3 || step == 300 ? NAN : step == 400 ? 10 : 0;
        }) == Steps{3, 300, 400});
  CHECK(with([](auto step) { return step < 100 ? 0 : step == 1500 ? INFINITY : 5; }) == Steps{100, 1500});
  CHECK(with([](auto step) { return step < 100 ? 0 : step < 900 ? 0.6 : NAN; }) == Steps{100, 900});
}

TEST_CASE(
    "the checkpoint before a spike outlasts retention and restarts, and rollback goes to it and says why") {
  const TempDir temp;
  for (const std::int64_t steps : {55, 80, 150}) train_with_losses({temp.path}, steps, diverges_at_61);
  Store(temp.path).prune({.overrides = {.max_bytes = 1}});
  CHECK(live_steps(temp.path) == Steps{55, 120, 150});

  const Outcome outcome = run_ckpt({"rollback", temp.path, "--before-spike"});
  CHECK_THAT(outcome.out,
             ContainsSubstring("at step 61 the loss went from about 2 to 9; step-00000055 is the last good"));
  CHECK(resumed_step(temp.path) == 55);
  train_with_losses({temp.path}, 100, [](auto) { return 2; });
  const Outcome again = run_ckpt({"rollback", temp.path, "--before-spike"});
  CHECK(again.status == 1);
  CHECK_THAT(again.err, ContainsSubstring("no loss spike on record since"));
  CHECK(run_ckpt({"rollback", temp.path, "55", "--before-spike"}).status == 2);
}

TEST_CASE("the hold is bounded in number and in time") {
  const TempDir temp;
  const auto every_50th = [](std::int64_t step) { return step % 50 == 0 ? 20 : 2; };
  train_with_losses({temp.path}, 280, every_50th);
  CHECK(live_steps(temp.path) == Steps{140, 190, 240, 270, 280});
  Store(temp.path).prune({.overrides = {.keep_spikes = 1}});
  CHECK(live_steps(temp.path) == Steps{240, 270, 280});
  Access::make<Store>(
      Context{.directory = temp.path, .now = [] { return system_time() + std::chrono::days(8); }})
      .prune();
  CHECK(live_steps(temp.path) == Steps{270, 280});
  CHECK_THAT(error_from(ErrorCode::not_found, [&] { Store(temp.path).rollback_before_spike(); }),
             ContainsSubstring("no good checkpoint from before"));
}

TEST_CASE(
    "a divergence that lasts all night keeps its hold through later spikes, and is seen when it recurs") {
  const TempDir temp;
  const Options options{.every = 100, .retention = {.keep_last = 2}, .log_every = GENERATE(1, 4)};
  const auto loss_at = [](std::int64_t step) {
    return step < 105 ? 2 : step > 1200 && step % 200 == 5 ? 500 : 50;
  };
  for (const std::int64_t steps : {3000, 300}) {
    train_with_losses({temp.path}, steps, loss_at, options);
    // Only the longer run has later spikes, for which an older prune might end the hold.
    CHECK((read_text(temp / "state.json").find("held-divergence") != std::string::npos) == (steps == 3000));
    const RollbackReport report = Store(temp.path).rollback_before_spike();
    CHECK(report.latest.step == 100);
    CHECK_THAT(report.reason, ContainsSubstring("at step 105"));
  }
}

TEST_CASE("a harder stage is not taken for the start of a later divergence, also across restarts") {
  const TempDir temp;
  const auto loss_at = [](std::int64_t step) { return step < 200 ? 1 : step < 650 ? 2 : 40; };
  for (const std::int64_t steps : {210, 660, 800})
    train_with_losses({temp.path}, steps, loss_at, {.every = 100, .retention = {.keep_last = 2}});
  CHECK(Store(temp.path).rollback_before_spike().latest.step == 600);
  const std::string log = run_ckpt({"log", temp.path}).out;
  CHECK_THAT(log, ContainsSubstring("the run has diverged: at step 650") &&
                      !ContainsSubstring("diverged: at step 200"));
}

TEST_CASE("a run that gives back most of what it has learned has diverged") {
  const auto [untrained, trained, collapsed] =
      GENERATE(table<double, double, double>({{10.8, 3.2, 7.4}, {10.8, 4.5, 10.8}, {0.1, -100, 0}}));
  SpikeRule rule;
  Steps diverged;
  for (std::int64_t step = 1; step <= 1300; ++step) {
    const double healthy = trained + (untrained - trained) * std::exp(static_cast<double>(-step) / 100);
    const auto news = rule.observe(step, step < 1000 ? healthy : collapsed);
    if (news && news->spike.has_diverged) diverged.push_back(news->spike.step);
  }
  CHECK(diverged == Steps{1000});
}

TEST_CASE("a restart does not judge an old spike again") {
  const TempDir temp;
  const bool has_diverged = GENERATE(false, true);
  // The odd batch leaves the part of the log that a restart reads, and the loss then outgrows its limit.
  const auto loss_at = [&](std::int64_t step) {
    if (has_diverged) return step > 4000 && step < 4300 ? 40 : 1.0;
    return (0.7 + 2 * (1 - std::exp(static_cast<double>(-step) / 1500))) * (step == 150 ? 6 : 1);
  };
  for (const std::int64_t steps : {4500, 4510, 4600})
    train_with_losses({temp.path}, steps, loss_at, {.every = 5000});
  std::vector<std::string> events;
  for (const Json& event : EventReader(Context{temp.path}).next()) {
    const std::string name = text_in(event, "event");
    if (name == "diverged" || name == "recovered") events.push_back(name);
  }
  CHECK(events ==
        (has_diverged ? std::vector<std::string>{"diverged", "recovered"} : std::vector<std::string>{}));
}

TEST_CASE("a rise too slow to be a spike is still a divergence, and counts from before it began") {
  const Steps found = spikes_in(
      [](auto step) {
        return (2 + 8 * std::exp(-step / 50.0)) * std::exp(std::max(step - 1000.0, 0.0) / 1500);
      },
      3000);
  REQUIRE(found.size() == 1);
  CHECK((found[0] > 800 && found[0] <= 1100));
}

TEST_CASE("a ragged divergence does not hide itself while the early fall is still in the window") {
  const std::vector ragged{28.3, 18.6, 10.2, 54.3, 35.3, 10.5, 61.8, 61.3, 10.0, 65.7, 64.1, 60.0};
  const auto loss_at = [&](std::int64_t step) {
    return step > 65 ? ragged.at(step - 66) : 3.3 + 2.6 * std::exp(-static_cast<double>(step) / 9);
  };
  CHECK(spikes_in(loss_at, 77) == Steps{66});
}
