#include <algorithm>
#include <map>

#include "foreign/contents.hpp"
#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "retention/decide.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"

namespace ckpt::internal {
namespace {

using Series = std::vector<ForeignItem*>;

using AllSeries = std::map<std::string, Series>;

// The newest of a series may not be one that a trainer can resume from.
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

Verdict decide_series(const Series& series, const Retention& policy, Timestamp now) {
  std::vector<Candidate> candidates;
  for (const ForeignItem* item : series) {
    candidates.push_back({.step = item->info.step,
                          .timestamp = item->modified,
                          .bytes = item->info.bytes,
                          .good = item->info.metadata->finite,
                          .pinned = !item->kept_because.empty(),
                          .abandoned_at = item->abandoned_at,
                          .score = score_of(item->info, policy)});
  }
  return decide(candidates, policy, now);
}

// The marker goes first, and durably, so that the tool never takes what is left for a whole checkpoint.
void remove_item(FileSystem& fs, const ForeignItem& item, PruneReport& report) {
  const bool is_folder = item.layout == Layout::hugging_face;
  const Path folder = is_folder ? item.info.path : item.folder;
  std::vector<std::string> names = is_folder ? fs.list(folder) : item.names;
  // PEFT writes a model card beside each adapter.
  const bool has_card = std::ranges::count(names, "adapter_config.json") > 0;
  const std::size_t others = std::erase_if(names, [&](const std::string& it) {
    return is_folder && !is_trainer_file(it) && !(has_card && it == "README.md");
  });
  std::ranges::stable_partition(names, [](const std::string& it) { return it == trainer_state_name; });
  for (const std::string& name : names) {
    remove_file_if_there(fs, folder / name);
    if (&name == names.data()) sync_directory(fs, folder);
  }
  if (is_folder && others == 0) fs.remove_directory(folder);
  if (others > 0)
    report.warnings.push_back(
        fmt::format("{} also holds files that are not the Trainer's; they stay", item.info.id));
}

class ForeignPruner {
 public:
  ForeignPruner(const ForeignRun& run, const PruneOptions& options)
      : run_(run),
        fs_(*run.context.fs),
        is_dry_(options.dry_run),
        policy_(overridden(read_policy(run.context), options.overrides)) {}

  PruneReport run() && {
    const Lock lock = is_dry_ || policy_ == Retention{} ? Lock() : lock_store(run_.context);
    std::vector<ForeignItem> items = run_.items();
    AllSeries all_series;
    for (ForeignItem& item : items) {
      if (item.info.status == Status::ok) all_series[item.info.series].push_back(&item);
    }
    keep_whole_sets(all_series);
    for (auto& [name, series] : all_series) prune_series(name, series, doubt_about(name, all_series));
    for (ForeignItem& item : items) {
      const auto decided = decisions_.find(&item);
      report_.decisions.push_back(
          decided != decisions_.end()
              ? decided->second
              : PruneDecision{item.info, true,
                              fmt::format("{}: {}", name_of(item.info.status), item.info.problem)});
    }
    if (lock) remove_empty_asides();
    return std::move(report_);
  }

 private:
  // Sizes can't show a flipped bit, and after this prune there would be nothing to fall back on.
  bool drops_damaged_survivor(Series& series, const Verdict& verdict) {
    Series survivors;
    for (std::size_t position = 0; position < series.size(); ++position) {
      if (keeps(verdict.reasons[position]) && series[position]->info.live)
        survivors.push_back(series[position]);
    }
    if (is_dry_ || survivors.size() != 1 || std::ranges::all_of(verdict.reasons, keeps)) return false;
    CheckpointInfo& info = survivors[0]->info = run_.verify(*survivors[0]);
    if (info.status == Status::ok) return false;
    report_.warnings.push_back(fmt::format("{} is {}, so an older checkpoint stays: {}", info.id,
                                           name_of(info.status), info.problem));
    std::erase(series, survivors[0]);
    return true;
  }

  // Why the names may not be those of one run. Empty if there is no such sign.
  std::string doubt_about(const std::string& name, const AllSeries& all) const {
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

  void keep_all(const Series& series, const std::string& reason) {
    for (const ForeignItem* item : series) decisions_[item] = {item->info, true, reason};
  }

  void warn_if_restarted(const Series& series, const Verdict& verdict) {
    const auto newest =
        std::find_if(series.rbegin(), series.rend(), [](const ForeignItem* it) { return it->info.live; });
    for (std::size_t position = 0; position < series.size() && newest != series.rend(); ++position) {
      const ForeignItem& item = *series[position];
      if (keeps(verdict.reasons[position]) || !item.info.live ||
          item.modified < (*newest)->modified + std::chrono::hours(1))
        continue;
      report_.warnings.push_back(fmt::format("{} goes by its number, although it was written long after {}",
                                             item.info.id, (*newest)->info.id));
      return;
    }
  }

  void prune_series(const std::string& name, Series& series, const std::string& doubt) {
    if (!doubt.empty() && policy_ != Retention{}) {
      report_.warnings.push_back(
          fmt::format("{} is not pruned, since it may be of several runs: {}; --pattern can tell them apart",
                      name, doubt));
      return keep_all(series, "may be of several runs");
    }
    Verdict verdict;
    do {
      verdict = decide_series(series, policy_, run_.context.now());
    } while (drops_damaged_survivor(series, verdict));
    if (verdict.metric_missing) {  // and here no score can come later
      report_.warnings.push_back(fmt::format(
          "{} is not pruned: keep_best ranks by '{}', which none of them has", name, best_metric(policy_)));
      return keep_all(series, "has no " + best_metric(policy_));
    }
    warn_if_restarted(series, verdict);
    if (verdict.bytes_over_budget > 0)
      report_.warnings.push_back(fmt::format("max_bytes can't be met: what must be kept of {} is {} over it",
                                             name, format_size(verdict.bytes_over_budget)));
    if (!is_dry_ && !std::ranges::all_of(verdict.reasons, keeps)) make_newest_durable(series);
    for (std::size_t position = 0; position < series.size(); ++position) {
      const ForeignItem& item = *series[position];
      const Reason reason = verdict.reasons[position];
      PruneDecision& decision = decisions_[&item] = {
          item.info, keeps(reason), reason == Reason::pinned ? item.kept_because : explain(reason, policy_)};
      if (!decision.keep) remove(item, decision);
    }
  }

  // These tools do not sync what they write, so a power cut could take the newest along with the deleted.
  void make_newest_durable(const Series& series) {
    const auto newest =
        std::find_if(series.rbegin(), series.rend(), [](const ForeignItem* it) { return it->info.live; });
    if (newest == series.rend()) return;
    const bool is_folder = (*newest)->layout == Layout::hugging_face;
    const Path folder = is_folder ? (*newest)->info.path : (*newest)->folder;
    for (const std::string& name : is_folder ? fs_.list(folder) : (*newest)->names) {
      if (!is_folder || is_trainer_file(name)) fs_.open(folder / name)->sync();
    }
    for (const Path& path : {folder, run_.context.directory}) sync_directory(fs_, path);
  }

  void remove(const ForeignItem& item, PruneDecision& decision) {
    try {
      const auto status = fs_.status(item.info.path);
      if (status && status->type == FileType::regular && status->modified > item.modified) {
        decision = {item.info, true, "it is being written again"};
        return;
      }
      if (!is_dry_) remove_item(fs_, item, report_);
      report_.freed_bytes += item.unshared_bytes;
    } catch (const Error& error) {
      decision = {item.info, true, "could not be deleted"};
      report_.errors.emplace_back(error.what());
    }
  }

  void remove_empty_asides() {
    for (const Aside& aside : run_.asides()) {
      const auto is_link_or_record = [&](const std::string& name) {
        return name == aside_record_name || fs_.status(aside.folder / name).value_or(FileStatus{}).is_symlink;
      };
      const bool has_lost_checkpoints = std::ranges::any_of(
          aside.names, [&](const std::string& it) { return !fs_.status(aside.folder / it); });
      const std::vector<std::string> names = fs_.list(aside.folder);
      if (aside.is_coming_back || !has_lost_checkpoints || !std::ranges::all_of(names, is_link_or_record))
        continue;
      for (const std::string& name : names) fs_.remove_file(aside.folder / name);
      fs_.remove_directory(aside.folder);
    }
  }

  const ForeignRun& run_;
  FileSystem& fs_;
  bool is_dry_;
  Retention policy_;
  std::map<const ForeignItem*, PruneDecision> decisions_;
  PruneReport report_;
};

}  // namespace

PruneReport prune_foreign(const ForeignRun& run, const PruneOptions& options) {
  return ForeignPruner(run, options).run();
}

}  // namespace ckpt::internal
