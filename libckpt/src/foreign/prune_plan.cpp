#include "foreign/prune_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "foreign/pattern.hpp"
#include "foreign/pointers.hpp"
#include "foreign/series.hpp"
#include "foreign/succession.hpp"
#include "foreign/whole_sets.hpp"
#include "formats/text/units.hpp"
#include "retention/decide.hpp"

namespace ckpt::internal {
namespace {

std::string quoted_for_shell(std::string_view text) {
  std::string word = "'";
  for (const char character : text) word += character == '\'' ? "'\\''" : std::string(1, character);
  return word + "'";
}

// Returns the option that prunes the series, unless its pattern would also take other files or other numbers.
std::optional<std::string> pattern_option(const Context& context, const Series& series) {
  const std::optional<std::string> pattern = pattern_for(series.name);
  if (!pattern) return std::nullopt;
  const EntryType type = series.items[0]->is_folder() ? EntryType::folder : EntryType::file;
  for (const std::string& name : context.fs->list(context.directory)) {
    const auto found = recognize_name(name, type), matched = recognize_by_pattern(name, type, *pattern);
    const bool belongs = found && found->series == series.name && !is_llmc(found->layout);
    if (belongs ? !matched || matched->step != found->step : matched.has_value()) return std::nullopt;
  }
  return "--pattern " + quoted_for_shell(*pattern);
}

// A pointer file that names more checkpoints than this may be a log, and gets a warning. A list of the best
// few checkpoints is seldom longer.
constexpr std::size_t max_named_by_pointer = 5;

// Makes one ForeignPlan. A checkpoint that is faulty, or whose series can't be judged safely, is kept.
class Planner {
 public:
  Planner(const ForeignRun& run, const Retention& policy, std::vector<ForeignItem> items,
          std::vector<ForeignItem> partners)
      : run_(run), policy_(policy), plan_{std::move(items)}, partners_(std::move(partners)) {}

  ForeignPlan run() && {
    for (const ForeignItem& item : plan_.items) {
      plan_.decisions.push_back(
          {item.info, true, fmt::format("{}: {}", name_of(item.info.status), item.info.problem)});
    }
    const std::vector<Series> all = series_in(plan_.items);
    if (waits_for_pointer(all)) return std::move(plan_);
    warn_of_long_pointers(all);
    warn_of_missing_required_file(all);
    keep_what_trainers_need(all);
    for (const Series& series : all) plan_series(series, all);
    return std::move(plan_);
  }

 private:
  std::size_t position_of(const ForeignItem& item) const {
    return static_cast<std::size_t>(&item - plan_.items.data());
  }

  void set_decision(const ForeignItem& item, bool keep, std::string reason) {
    plan_.decisions[position_of(item)] = {item.info, keep, std::move(reason)};
  }

  bool is_deleted(const ForeignItem* item) const { return !plan_.decisions[position_of(*item)].keep; }

  void keep_all(const Series& series, const std::string& reason) {
    for (const ForeignItem* item : series.items) set_decision(*item, true, reason);
  }

  bool waits_for_pointer(std::span<const Series> all) {
    if (policy_ == Retention{}) return false;
    for (const Pointer& pointer : read_pointers(run_.context)) {
      if (pointer.problem.empty()) continue;
      plan_.warnings.push_back(fmt::format("nothing is pruned, since {} may name any checkpoint: {}",
                                           pointer.name, pointer.problem));
      for (const Series& series : all) keep_all(series, pointer.name + " may name it");
      return true;
    }
    return false;
  }

  // Returns whether the policy would delete any of these, if they were one run and nothing else kept them.
  bool exceeds_policy(const std::vector<ForeignItem*>& items) const {
    std::vector<Candidate> candidates;
    candidates.reserve(items.size());
    for (const ForeignItem* item : items) candidates.emplace_back(item->to_candidate(policy_)).pinned = false;
    return !std::ranges::all_of(decide(candidates, policy_, run_.context.now()).reasons, keeps);
  }

  // A small log may pass for a pointer file, and would then keep the folder from being pruned unnoticed.
  void warn_of_long_pointers(std::span<const Series> all) {
    for (const Pointer& pointer : read_pointers(run_.context)) {
      std::map<std::string, std::size_t> named;
      for (const std::size_t position : named_by(pointer.text, plan_.items))
        ++named[plan_.items[position].info.series];
      const auto held = std::ranges::find_if(all, [&](const Series& it) {
        return named[it.name] > max_named_by_pointer && exceeds_policy(it.live());
      });
      if (held == all.end()) continue;
      plan_.warnings.push_back(fmt::format(
          "{} names {} checkpoints of {}, so they all stay; if that file is a log, rename it to end in .log",
          pointer.name, named[held->name], held->name));
    }
  }

  // Without checkpoint_last.pt, each of fairseq's files is a series of its own, and would stay unnoticed.
  void warn_of_missing_required_file(std::span<const Series> all) {
    std::map<const NameLayout*, std::vector<ForeignItem*>> alone;
    for (const Series& series : all) {
      ForeignItem* item = series.items[0];
      const auto named =
          recognize_name(item->names[0], EntryType::file, [](std::string_view) { return true; });
      if (series.items.size() == 1 && !item->name_layout && named && named->layout)
        alone[named->layout].push_back(item);
    }
    for (const auto& [layout, items] : alone) {
      if (!run_.pattern.empty() || !exceeds_policy(items)) continue;
      plan_.warnings.push_back(
          fmt::format("files such as {} are not pruned, since there is no {}. If they are {}'s, prune them "
                      "with --pattern {}",
                      items[0]->info.id, layout->required_file, layout->tool,
                      quoted_for_shell(series_of_pattern(layout->names[0]))));
    }
  }

  void keep_what_trainers_need(std::vector<Series> all) {
    for (Series& series : series_in(partners_)) all.push_back(std::move(series));
    std::vector<Series> runs;
    for (const Series& series : all) {
      for (Series& run : split_into_runs(series)) runs.push_back(std::move(run));
    }
    for (const Series& run : runs) {
      if (const std::vector<ForeignItem*> live = run.live(); !live.empty())
        keep_best_named_by(*live.back(), plan_.items);
    }
    keep_whole_sets(runs);
  }

  void plan_series(const Series& series, std::span<const Series> all) {
    if (const std::string sign = sign_of_mixed_runs(series, all); !sign.empty() && policy_ != Retention{}) {
      plan_.warnings.push_back(
          fmt::format("{} is not pruned, since its files may come from several runs: {}; use --pattern to "
                      "select one run's files",
                      series.name, sign));
      return keep_all(series, "may be of several runs");
    }
    const bool is_proven = counts_progress(series, all);
    const std::vector<Series> runs = is_proven ? split_into_runs(series) : std::vector{series};
    for (const Series& run : runs) apply_policy(run);
    if (!is_proven) keep_unproven(series);
    if (runs.size() > 1 && exceeds_policy(series.live())) warn_of_later_run(series, runs.back());
    for (const Series& run : runs) note_what_stays(run);
  }

  void apply_policy(const Series& run) {
    std::vector<Candidate> candidates;
    candidates.reserve(run.items.size());
    for (const ForeignItem* item : run.items) candidates.push_back(item->to_candidate(policy_));
    const Verdict verdict = decide(candidates, policy_, run_.context.now());
    if (verdict.metric_missing) {  // Unlike in our own runs, no score can be recorded later.
      plan_.warnings.push_back(
          fmt::format("{} is not pruned: keep_best ranks by '{}', which none of its checkpoints has; choose "
                      "another best_metric, or remove keep_best",
                      run.name, best_metric(policy_)));
      return keep_all(run, "has no " + best_metric(policy_));
    }
    if (!newest_good_of(run) && !std::ranges::all_of(verdict.reasons, keeps)) {
      plan_.warnings.push_back(fmt::format(
          "{} is not pruned: it has no checkpoint that is whole, is on the live line and has a finite loss",
          run.name));
      return keep_all(run, "its series has no good checkpoint");
    }
    if (verdict.bytes_over_budget > 0)
      plan_.warnings.push_back(
          fmt::format("max_bytes can't be met: the checkpoints of {} that must be kept exceed it by {}",
                      run.name, format_size(verdict.bytes_over_budget)));
    for (std::size_t position = 0; position < run.items.size(); ++position) {
      const ForeignItem& item = *run.items[position];
      const Reason reason = verdict.reasons[position];
      set_decision(item, keeps(reason),
                   reason == Reason::pinned ? item.kept_because : explain(reason, policy_));
    }
  }

  static const ForeignItem* newest_good_of(const Series& run) {
    const auto found = std::find_if(run.items.rbegin(), run.items.rend(), [](const ForeignItem* it) {
      return it->info.live && it->info.metadata->finite;
    });
    return found == run.items.rend() ? nullptr : *found;
  }

  // Keeps the live files of a series whose numbers may not count steps. The policy still applies to its
  // rolled-back files, because the user's rollback treated them as later checkpoints.
  void keep_unproven(const Series& series) {
    const Series live{series.name, series.live()};
    if (std::ranges::none_of(live.items, [&](const ForeignItem* it) { return is_deleted(it); })) return;
    keep_all(live, "its number may not count steps");
    plan_.warnings.push_back(fmt::format(
        "{} is not pruned, since its numbers may count parts, ranks or separate models. If these are "
        "successive checkpoints of one run, prune them with {}",
        series.name, pattern_option(run_.context, series).value_or("a pattern that names only them")));
  }

  void warn_of_later_run(const Series& series, const Series& last_run) {
    const ForeignItem *highest = series.live().back(), *newest = last_run.live().back();
    if (highest == newest) return;
    plan_.warnings.push_back(
        fmt::format("{} seems to be of a later run than {}, so the policy is applied to each run separately",
                    newest->info.id, highest->info.id));
  }

  void note_what_stays(const Series& run) {
    if (std::ranges::none_of(run.items, [&](const ForeignItem* it) { return is_deleted(it); })) return;
    const ForeignItem* newest = newest_good_of(run);
    for (const ForeignItem* item : run.items) {
      if (item == newest || item->is_needed_to_resume) plan_.relied_on.push_back(position_of(*item));
    }
  }

  const ForeignRun& run_;
  const Retention& policy_;
  ForeignPlan plan_;
  std::vector<ForeignItem> partners_;
};

const CheckpointInfo& read_in_full(const ForeignRun& run, const ForeignItem& item, Verified& verified) {
  const Verified::key_type key{item.info.path, item.modified, item.info.bytes};
  if (!verified.contains(key)) verified.emplace(key, run.verify(item));
  return verified.at(key);
}

}  // namespace

ForeignPlan plan_foreign_prune(const ForeignRun& run, const Retention& policy, Verified* verified) {
  std::vector<ForeignItem> items = run.items();
  const std::vector<ForeignItem> partners = run.partners();
  std::vector<std::string> damage;
  // A damaged checkpoint changes what other ranks must keep too, so the whole plan is made again.
  while (true) {
    ForeignPlan plan = Planner(run, policy, items, partners).run();
    const std::size_t known = damage.size();
    for (const std::size_t position : verified ? plan.relied_on : std::vector<std::size_t>()) {
      const CheckpointInfo& found = read_in_full(run, items[position], *verified);
      if (found.status == Status::ok) continue;
      items[position].info.status = found.status;
      items[position].info.problem = found.problem;
      damage.push_back(fmt::format("{} is {}, so an older checkpoint stays: {}", found.id,
                                   name_of(found.status), found.problem));
    }
    if (damage.size() > known) continue;
    plan.warnings.insert(plan.warnings.begin(), damage.begin(), damage.end());
    return plan;
  }
}

}  // namespace ckpt::internal
