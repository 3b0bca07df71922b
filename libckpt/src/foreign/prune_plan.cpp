#include "foreign/prune_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "foreign/series.hpp"
#include "formats/text/units.hpp"
#include "retention/decide.hpp"

namespace ckpt::internal {
namespace {

using Series = std::vector<ForeignItem*>;
using AllSeries = std::map<std::string, Series>;

// Returns null if every checkpoint of the series is rolled back.
const ForeignItem* newest_live(const Series& series) {
  const auto found =
      std::find_if(series.rbegin(), series.rend(), [](const ForeignItem* it) { return it->info.live; });
  return found == series.rend() ? nullptr : *found;
}

// A trainer may be unable to resume from the newest checkpoint of a series. So this also keeps the newest
// that has an optimizer, and the newest that has its companion file in another series.
void keep_whole_sets(const AllSeries& all) {
  const auto keep = [](ForeignItem& item, const std::string& reason) {
    if (item.kept_because.empty()) item.kept_because = reason;
  };
  for (const auto& [name, series] : all) {
    const auto resumable = std::find_if(series.rbegin(), series.rend(), [](const ForeignItem* it) {
      return it->info.live && it->has_optimizer;
    });
    const auto newest =
        std::find_if(series.rbegin(), series.rend(), [](const ForeignItem* it) { return it->info.live; });
    if (resumable != series.rend() && resumable != newest) keep(**resumable, "the newest with an optimizer");
    for (const auto& [other_name, others] : all) {
      if (other_name == name || !(is_companion(name) || is_companion(other_name))) continue;
      const auto paired = std::find_if(newest, series.rend(), [&, &with = others](const ForeignItem* it) {
        return std::ranges::any_of(
            with, [&](const ForeignItem* other) { return other->info.live && other->place == it->place; });
      });
      if (paired != series.rend() && paired != newest)
        keep(**paired, "the newest that has its " + other_name);
    }
  }
}

// Returns why the series may mix the checkpoints of several runs, or an empty string if nothing suggests it.
std::string sign_of_several_runs(const std::string& name, const AllSeries& all) {
  const Series& series = all.at(name);
  const auto twin = std::ranges::adjacent_find(series, [](const ForeignItem* a, const ForeignItem* b) {
    return b->info.live && a->place == b->place;
  });
  if (twin != series.end())
    return fmt::format("{} and {} have the same number", twin[0]->info.id, twin[1]->info.id);
  for (const auto& [other, items] : all) {
    if (other != name && without_version(other) == without_version(name))
      return fmt::format("there is also {}", other);
  }
  return {};
}

// Makes one ForeignPlan. A checkpoint that is faulty, or whose series can't be judged safely, is kept.
class Planner {
 public:
  Planner(const ForeignRun& run, const Retention& policy, Verified* verified)
      : run_(run), policy_(policy), verified_(verified), plan_{run.items()} {}

  ForeignPlan run() && {
    AllSeries all_series;
    for (ForeignItem& item : plan_.items) {
      plan_.decisions.emplace_back();
      keep_as_faulty(item);
      if (item.info.status == Status::ok) all_series[item.info.series].push_back(&item);
    }
    keep_whole_sets(all_series);
    for (auto& [name, series] : all_series) plan_series(name, series, sign_of_several_runs(name, all_series));
    return std::move(plan_);
  }

 private:
  std::size_t position_of(const ForeignItem& item) const {
    return static_cast<std::size_t>(&item - plan_.items.data());
  }

  void set_decision(const ForeignItem& item, bool keep, std::string reason) {
    plan_.decisions[position_of(item)] = {item.info, keep, std::move(reason)};
  }

  void keep_as_faulty(const ForeignItem& item) {
    set_decision(item, true, fmt::format("{}: {}", name_of(item.info.status), item.info.problem));
  }

  void keep_all(const Series& series, const std::string& reason) {
    for (const ForeignItem* item : series) set_decision(*item, true, reason);
  }

  bool is_whole(ForeignItem& item) {
    const Verified::key_type key{item.info.path, item.modified, item.info.bytes};
    if (!verified_->contains(key)) verified_->emplace(key, run_.verify(item));
    item.info.status = verified_->at(key).status;
    item.info.problem = verified_->at(key).problem;
    return item.info.status == Status::ok;
  }

  // A sole survivor that turns out to be damaged leaves the series, so that an older checkpoint stays.
  Verdict decide_series(Series& series) {
    while (true) {
      std::vector<Candidate> candidates;
      for (const ForeignItem* item : series) candidates.push_back(item->to_candidate(policy_));
      Verdict verdict = decide(candidates, policy_, run_.context.now());
      const auto position = verified_ ? sole_survivor(candidates, verdict) : std::nullopt;
      if (!position || is_whole(*series[*position])) return verdict;
      ForeignItem* const damaged = series[*position];
      plan_.warnings.push_back(fmt::format("{} is {}, so an older checkpoint stays: {}", damaged->info.id,
                                           name_of(damaged->info.status), damaged->info.problem));
      keep_as_faulty(*damaged);
      std::erase(series, damaged);
    }
  }

  void warn_if_restarted(const Series& series, const Verdict& verdict) {
    const ForeignItem* newest = newest_live(series);
    for (std::size_t position = 0; newest && position < series.size(); ++position) {
      const ForeignItem& item = *series[position];
      if (keeps(verdict.reasons[position]) || !item.info.live ||
          item.modified < newest->modified + std::chrono::hours(1))
        continue;
      plan_.warnings.push_back(fmt::format("{} goes by its number, although it was written long after {}",
                                           item.info.id, newest->info.id));
      return;
    }
  }

  void plan_series(const std::string& name, Series& series, const std::string& ambiguity) {
    if (!ambiguity.empty() && policy_ != Retention{}) {
      plan_.warnings.push_back(
          fmt::format("{} is not pruned, since it may be of several runs: {}; --pattern can tell them apart",
                      name, ambiguity));
      return keep_all(series, "may be of several runs");
    }
    const Verdict verdict = decide_series(series);
    if (verdict.metric_missing) {  // Unlike in our own runs, no score can be recorded later.
      plan_.warnings.push_back(fmt::format(
          "{} is not pruned: keep_best ranks by '{}', which none of them has", name, best_metric(policy_)));
      return keep_all(series, "has no " + best_metric(policy_));
    }
    warn_if_restarted(series, verdict);
    if (verdict.bytes_over_budget > 0)
      plan_.warnings.push_back(fmt::format("max_bytes can't be met: what must be kept of {} is {} over it",
                                           name, format_size(verdict.bytes_over_budget)));
    if (const ForeignItem* newest = newest_live(series);
        newest && !std::ranges::all_of(verdict.reasons, keeps))
      plan_.relied_on.push_back(position_of(*newest));

    for (std::size_t position = 0; position < series.size(); ++position) {
      const ForeignItem& item = *series[position];
      const Reason reason = verdict.reasons[position];
      set_decision(item, keeps(reason),
                   reason == Reason::pinned ? item.kept_because : explain(reason, policy_));
    }
  }

  const ForeignRun& run_;
  const Retention& policy_;
  Verified* verified_;
  ForeignPlan plan_;
};

}  // namespace

ForeignPlan plan_foreign_prune(const ForeignRun& run, const Retention& policy, Verified* verified) {
  return Planner(run, policy, verified).run();
}

}  // namespace ckpt::internal
