#include "store/prune_plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "formats/text/units.hpp"
#include "retention/decide.hpp"

namespace ckpt::internal {

PrunePlan::PrunePlan(const Catalog& catalog, Retention policy, bool writer_gone)
    : catalog_(catalog), policy_(std::move(policy)), writer_gone_(writer_gone) {
  const std::vector<Candidate> candidates = catalog.candidates(policy_, candidates_);
  verdict_ = decide(candidates, policy_, catalog.context().now());
  if (const auto position = internal::sole_survivor(candidates, verdict_))
    sole_survivor_ = candidates_[*position];
  for (const Item* item : candidates_) {
    if (item->entry.is_committed()) newest_sequence_ = item->sequence;
  }
  if (!catalog.state().moves.empty())
    newest_sequence_ = std::max(newest_sequence_, catalog.state().moves.back().first);

  has_good_ = std::ranges::any_of(candidates_, &Item::is_good);
  for (const Item& item : catalog.items()) {
    if (item.leftover && has_good_ && is_writer_dead(item)) to_delete_.push_back(&item);
  }
  for (std::size_t position = 0; position < candidates_.size(); ++position) {
    if (!keeps(verdict_.reasons[position])) to_delete_.push_back(candidates_[position]);
  }
}

// A store has only one save under way at a time, so a later commit or rollback proves that the leftover's
// save is over, whichever host it ran on.
bool PrunePlan::is_writer_dead(const Item& leftover) const {
  if (leftover.sequence < newest_sequence_) return true;
  const auto& origin = leftover.entry.origin;
  return writer_gone_ && origin && Host{origin->host, origin->boot} == catalog_.context().host;
}

std::vector<const Item*> PrunePlan::relied_on(std::size_t at_most) const {
  std::vector<const Item*> items;
  for (const std::size_t position : verdict_.relied_on) {
    // Only the newest checkpoints of a long window are checked. The few that other rules keep are all
    // checked.
    const Reason reason = verdict_.reasons[position];
    if (items.size() < at_most || (reason != Reason::last && reason != Reason::major))
      items.push_back(candidates_[position]);
  }
  return items;
}

std::string PrunePlan::reason(const Item& item) const {
  if (item.status == Status::unreadable) return "can't be read";
  if (!item.ours)
    return item.entry.identity() ? "copied in from elsewhere" : "nothing proves that it is ours";
  if (!item.is_removable()) return item.entry.is_symlink ? "a symbolic link" : "renamed by hand";
  if (item.leftover && !is_writer_dead(item)) return "its writer may be alive";
  if (item.leftover && has_good_) return "left by a writer that is gone";
  if (!item.is_candidate()) return explain(item.pinned ? Reason::pinned : Reason::none_is_good, policy_);
  const auto position = std::ranges::lower_bound(candidates_, &item) - candidates_.begin();
  return explain(verdict_.reasons[static_cast<std::size_t>(position)], policy_);
}

std::string missing_metric_warning(const Retention& policy) {
  return fmt::format("keep_best ranks by '{}', which no checkpoint has", best_metric(policy));
}

std::vector<std::string> PrunePlan::warnings() const {
  std::vector<std::string> warnings;
  if (verdict_.bytes_over_budget > 0) {
    warnings.push_back(
        fmt::format("max_bytes ({}) can't be met: the checkpoints that must stay are {} over it; raise "
                    "max_bytes, or keep fewer majors and pins",
                    format_size(policy_.max_bytes.value_or(0)), format_size(verdict_.bytes_over_budget)));
  }
  if (!verdict_.stranded.empty()) {
    std::vector<std::string> names;
    std::uint64_t bytes = 0;
    for (const std::size_t position : verdict_.stranded) {
      names.push_back(candidates_[position]->name());
      bytes += candidates_[position]->entry.bytes;
    }
    warnings.push_back(
        fmt::format("files have been short or missing for a day or more in {} ({}); such a checkpoint may be "
                    "a major, the best or the newest, so it stays{} until you restore its files or delete it",
                    fmt::join(names, ", "), format_size(bytes),
                    policy_.max_bytes > 0U ? ", and counts against max_bytes," : ""));
  }
  if (verdict_.metric_missing) warnings.push_back(missing_metric_warning(policy_));
  return warnings;
}

}  // namespace ckpt::internal
