#include <random>

#include "foreign/support.hpp"
#include "support/process.hpp"

// A prune deletes only what is shown to be successive checkpoints of one run.

using namespace ckpt;

namespace {

// Each pair is a step and how many minutes ago it was saved.
using Saves = std::vector<std::pair<int, int>>;

void write_saves(const fs::path& run, const Saves& saves) {
  for (const auto& [step, minutes] : saves) {
    write_text(run / fmt::format("step{}.pt", step), pt_file(step));
    set_age(run / fmt::format("step{}.pt", step), std::chrono::minutes(minutes));
  }
}

void write_at_even_pace(const fs::path& run, const Steps& steps, std::chrono::milliseconds pause) {
  for (const std::int64_t step : steps) write_checkpoints(run, {fmt::format("step{}.pt", step)});
  auto time = fs::file_time_type::clock::now() - pause * std::ssize(steps);
  for (const std::int64_t step : steps)
    fs::last_write_time(run / fmt::format("step{}.pt", step), time += pause);
}

constexpr int last_week = 7 * 24 * 60;

}  // namespace

TEST_CASE("a bare number is listed and left, and the pattern that is printed prunes it from a shell") {
  const auto [before, after] =
      GENERATE(table<std::string, std::string>({{"model_", ".pt"},
                                                {"", ".pt"},
                                                {"net_batch", ".pth"},
                                                {"-x model_", "_loss0.5.pt"},
                                                {"Ann's \"$HOME\" `é` \\! model_", ".pt"},
                                                {"{a,b}\t\xff model_", ".pt"}}));
  const TempDir run;
  const NameSet names{before + "1" + after, before + "2" + after, before + "3" + after};
  write_checkpoints(run.path, names);
  CHECK(live_steps(run.path) == Steps{1, 2, 3});
  CHECK(run_ckpt({"prune", run.path, "--keep-last", "3"}).err.empty());
  const Outcome refusal = run_ckpt({"prune", run.path, "--keep-last", "1"});
  CHECK(refusal.status == 0);
  CHECK(visible_names(run.path) == names);

  REQUIRE_THAT(refusal.err, ContainsSubstring("--pattern '"));
  const std::string option = refusal.err.substr(refusal.err.find("--pattern"));
  CHECK(run_shell("ckpt prune " + shell_word(run.path) + " --keep-last 1 " + option).status == 0);
  CHECK(visible_names(run.path) == NameSet{before + "3" + after});
}

TEST_CASE("no pattern is printed that would also take another series") {
  const TempDir run;
  write_checkpoints(run.path, {"model_1_loss0.5.pt", "model_2_loss0.4.pt", "model_0_loss0.9_ema.pt"});
  CHECK_THAT(prune_to_last(run.path, 1).warnings.at(0), ContainsSubstring("a pattern that names only them"));
  CHECK(visible_names(run.path).size() == 3);
}

TEST_CASE("a pattern keeps the scores that are in the names") {
  const TempDir run;
  write_checkpoints(run.path, {"model_1_loss0.5.pt", "model_2_loss0.1.pt", "model_3_loss0.4.pt"});
  Store(run.path, {}, "model_{step}_loss*.pt").prune({.overrides = {.keep_last = 1, .keep_best = 1}});
  CHECK(live_steps(run.path) == Steps{2, 3});
}

TEST_CASE("a count in the files shows progress if it follows the number in their names") {
  const auto [key, counts, is_pruned] =
      GENERATE(table<std::string, Steps, bool>({{"iteration", {1, 2, 3}, true},
                                                {"epoch", {0, 1, 2}, true},
                                                {"step", {2, 3}, true},
                                                {"step", {500, 1000, 1500}, true},
                                                {"step", {900, 900, 900}, false},
                                                {"epoch", {2, 2, 2}, false},
                                                {"epoch", {7, 12, 31}, false},
                                                {"epoch", {7, 12}, false},
                                                {"step", {30, 20, 10}, false},
                                                {"rank", {1, 2, 3}, false}}));
  const TempDir run;
  for (std::size_t index = 0; index < counts.size(); ++index) {
    write_text(run / fmt::format("model_{}.pt", index + 1), pt_file_with({{key, counts[index]}}));
    write_text(run / fmt::format("optimizer_{}.pt", index + 1), pt_file(0));
  }
  CHECK(prune_to_last(run.path, 1).warnings.empty() == is_pruned);
  CHECK(visible_names(run.path).size() == (is_pruned ? 2 : 2 * counts.size()));
}

TEST_CASE("optimizers that are numbered by rank stay beside a model that is numbered by step") {
  const TempDir run;
  write_checkpoints(
      run.path, {"model_step1.pt", "model_step2.pt", "optimizer_0.pt", "optimizer_1.pt", "optimizer_2.pt"});
  prune_to_last(run.path, 1);
  CHECK(visible_names(run.path) ==
        NameSet{"model_step2.pt", "optimizer_0.pt", "optimizer_1.pt", "optimizer_2.pt"});
}

TEST_CASE("a word that may also name a rank or a setting shows progress only where nothing says otherwise") {
  const auto [form, is_pruned] = GENERATE(table<std::string, bool>(
      {{"model_step100_ep{0}.pt", false}, {"model_tp0_ep{0}.pt", false}, {"checkpoint_100_ep{0}.pt", false},
       {"experts_ep{0}.pt", false},       {"ep{0}_epoch7.pt", false},    {"batch{0}_epoch7.pt", false},
       {"epochs{0}_step7.pt", false},     {"steps{0}_step7.pt", false},  {"warmup_steps{0}_epoch7.pt", false},
       {"max_iter{0}.pt", false},         {"num_epochs{0}.pt", false},   {"model_ep{0}.pt", true},
       {"resnet50_ep{0}.pt", true},       {"ep{0}_step{0}00.pt", true},  {"step{0}_tp0_ep1.pt", true},
       {"epoch{0}_ep1.pt", true},         {"epoch{0}_step100.pt", true}, {"epoch7_batch{0}.pt", true},
       {"batch32_epoch{0}.pt", true},     {"warmup_epoch{0}.pt", true},  {"steps{0}_rank0.pt", true}}));
  CAPTURE(form);
  const TempDir run;
  for (const int number : {1, 2, 3}) write_checkpoints(run.path, {fmt::format(fmt::runtime(form), number)});
  CHECK(prune_to_last(run.path, 1).warnings.empty() == is_pruned);
  CHECK(visible_names(run.path).size() == (is_pruned ? 1 : 3));
}

TEST_CASE("the contents tell whether ep counts epochs") {
  const std::string form = GENERATE("model_ep{}.pt", "model_step100_ep{}.pt", "model_rank0_ep{}.pt");
  const bool counts_epochs = GENERATE(false, true);
  const TempDir run;
  for (const int number : {0, 1, 2})
    write_text(run / fmt::format(fmt::runtime(form), number),
               pt_file_with({{"step", 100}, {"epoch", counts_epochs ? number : 1}}));
  prune_to_last(run.path, 1);
  CHECK(visible_names(run.path).size() == (counts_epochs ? 1 : 3));
}

TEST_CASE("a rollback among bare numbers warns, and can be undone") {
  const TempDir run;
  write_checkpoints(run.path, {"model_1.pt", "model_2.pt"});
  Warnings warnings;
  Store store(run.path, warnings.logger());
  store.rollback("1");
  CHECK_THAT(warnings.text(), ContainsSubstring("may count parts"));
  CHECK(store.undo_rollback().latest.step == 2);
}

TEST_CASE("each of several runs in one folder has the policy to itself") {
  const auto [saves, kept] = GENERATE(table<Saves, Steps>(
      {{{{9, last_week + 2}, {10, last_week + 1}, {11, last_week}, {2, 3}, {4, 2}, {6, 1}}, {4, 6, 10, 11}},
       // The second run has saved once, or has passed the first.
       {{{9, last_week + 2}, {10, last_week + 1}, {11, last_week}, {2, 1}}, {2, 10, 11}},
       {{{9, last_week + 1}, {11, last_week}, {4, 3}, {8, 2}, {12, 1}}, {8, 9, 11, 12}},
       // It began at once.
       {{{9, 12}, {10, 11}, {11, 10}, {2, 9}, {4, 7}, {6, 1}}, {4, 6, 10, 11}},
       // The first run is a copy.
       {{{11, last_week + 2}, {9, last_week + 1}, {1, last_week}, {2, 2}, {4, 1}}, {2, 4, 9, 11}},
       // There are three runs.
       {{{11, last_week}, {5, 502}, {6, 501}, {7, 500}, {1, 3}, {2, 2}, {3, 1}}, {2, 3, 6, 7, 11}},
       // Each was pruned to one file.
       {{{11, last_week}, {7, 5000}, {5, 2500}, {1, 1}}, {1, 5, 7, 11}},
       // One run has paused for a week.
       {{{1, last_week + 1}, {2, last_week}, {3, 2}, {4, 1}}, {3, 4}}}));
  const TempDir run;
  write_saves(run.path, saves);
  for (int again = 0; again < 2; ++again) {
    const PruneReport report = prune_to_last(run.path, 2);
    CHECK(live_steps(run.path) == kept);
    CHECK(report.warnings.empty() == (saves.back().first == kept.back()));
  }
}

TEST_CASE("a run that starts seconds after another keeps its files") {
  const auto [steps, kept] = GENERATE(table<Steps, Steps>({{{8, 9, 10, 1}, {1, 9, 10}},
                                                           {{3, 4, 5, 1, 2}, {1, 2, 4, 5}},
                                                           // This is also the order of their names.
                                                           {{2000, 2500, 3000, 500}, {500, 2500, 3000}},
                                                           {{8, 9, 10, 4, 5, 6, 1}, {1, 5, 6, 9, 10}}}));
  const TempDir run;
  write_at_even_pace(run.path, steps, std::chrono::seconds(GENERATE(2, 60)));
  for (int again = 0; again < 2; ++again) {
    CHECK_THAT(prune_to_last(run.path, 2).warnings.at(0), ContainsSubstring("seems to be of a later run"));
    CHECK(live_steps(run.path) == kept);
  }
}

TEST_CASE("a run that starts after a scrambled copy keeps its files") {
  const TempDir run;
  write_at_even_pace(run.path, {7, 11, 5, 9, 8, 12, 10, 6}, std::chrono::milliseconds(10));
  write_saves(run.path, {{1, -2}, {2, -3}, {3, -4}});
  for (int again = 0; again < 2; ++again) {
    prune_to_last(run.path, 2);
    CHECK(live_steps(run.path) == Steps{2, 3, 11, 12});
  }
}

TEST_CASE("a copy is pruned by number, in whatever order its files were written") {
  Steps steps{2, 4, 9, 10, 11};
  do {
    const TempDir run;
    write_at_even_pace(run.path, steps, std::chrono::milliseconds(100));
    CHECK(prune_to_last(run.path, 2).warnings.empty());
    REQUIRE(live_steps(run.path) == Steps{10, 11});
  } while (std::ranges::next_permutation(steps).found);
}

TEST_CASE("a slow copy is pruned by number") {
  Steps steps(GENERATE(12, 20));
  std::iota(steps.begin(), steps.end(), 1);
  const std::string_view order = GENERATE("by name", "in reverse", "shuffled", "shuffled again");
  if (order == "by name") std::ranges::sort(steps, {}, [](std::int64_t it) { return std::to_string(it); });
  if (order == "in reverse") std::ranges::reverse(steps);
  if (order.starts_with("shuffled")) std::ranges::shuffle(steps, std::mt19937(order.size()));
  const TempDir run;
  write_at_even_pace(run.path, steps, std::chrono::minutes(GENERATE(1, 15, 120)));
  for (int again = 0; again < 2; ++again) {
    CHECK(prune_to_last(run.path, 2).warnings.empty());
    CHECK(live_steps(run.path) == Steps{std::ssize(steps) - 1, std::ssize(steps)});
  }
}

TEST_CASE("a rollback and its undo are not taken for a second run") {
  const TempDir run;
  write_saves(run.path, {{1, last_week + 3}, {2, last_week + 2}, {8, last_week + 1}, {9, last_week}});
  Store(run.path).rollback("2");
  write_saves(run.path, {{3, 2}, {4, 1}});
  CHECK(prune_to_last(run.path, 3).warnings.empty());
  CHECK(live_steps(run.path) == Steps{2, 3, 4});
  Store(run.path).undo_rollback();
  CHECK(prune_to_last(run.path, 2).warnings.empty());
  CHECK(live_steps(run.path) == Steps{8, 9});
}
