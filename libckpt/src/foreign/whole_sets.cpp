#include "foreign/whole_sets.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "foreign/series.hpp"

namespace ckpt::internal {
namespace {

void keep_for_resume(ForeignItem& item, const std::string& reason) {
  item.keep(reason);
  item.is_needed_to_resume = true;
}

// Keeps each checkpoint unless some newer one has all of its parts.
void keep_fullest(const Series& run) {
  std::vector<const ForeignItem*> newer;
  const std::vector<ForeignItem*> live = run.live();
  for (ForeignItem* item : live | std::views::reverse) {
    const auto has_its_parts = [&](const ForeignItem* it) {
      return std::ranges::includes(it->parts, item->parts);
    };
    if (std::ranges::any_of(newer, has_its_parts)) continue;
    if (!newer.empty()) {
      const auto lacking = std::ranges::find_if(
          item->parts, [&](const std::string& it) { return !newer[0]->parts.contains(it); });
      keep_for_resume(*item, "the newest with " + *lacking);
    }
    newer.push_back(item);
  }
}

// `runs` are the parts of the same checkpoints, such as the files of each rank.
void keep_together(const std::vector<const Series*>& runs) {
  std::map<Place, std::vector<ForeignItem*>> by_place;
  std::set<std::string> names;
  // A rank may have left the job for good, so the newest place that all have is not enough.
  std::map<Place, std::string> needed;
  for (const Series* run : runs) {
    const std::vector<ForeignItem*> live = run->live();
    if (live.empty()) continue;
    for (ForeignItem* item : live) by_place[item->place].push_back(item);
    names.insert(run->name);
    needed.emplace(live.back()->place, "the newest that has its " + run->name);
  }
  for (const auto& [place, items] : by_place | std::views::reverse) {
    if (items.size() < names.size()) continue;
    needed.emplace(place, "the newest that has all its parts");
    break;
  }
  for (const Series* run : runs) {
    const std::vector<ForeignItem*> live = run->live();
    for (ForeignItem* item : live) {
      const std::vector<ForeignItem*>& parts = by_place.at(item->place);
      const auto pinned = std::ranges::find_if(parts, [](const ForeignItem* it) { return it->info.pinned; });
      if (pinned != parts.end()) item->keep("it belongs with " + (*pinned)->info.id);
      if (item != live.back() && needed.contains(item->place)) keep_for_resume(*item, needed.at(item->place));
    }
  }
}

}  // namespace

void keep_whole_sets(std::span<const Series> runs) {
  std::map<std::string, std::vector<const Series*>> by_name;  // The ranks of one series share a name here.
  for (const Series& run : runs) {
    keep_fullest(run);
    by_name[without_rank(run.name)].push_back(&run);
  }
  for (const auto& [name, ranks] : by_name) {
    keep_together(ranks);
    if (!is_companion(name)) continue;
    for (const auto& [other_name, others] : by_name) {
      if (other_name == name) continue;
      std::vector<const Series*> both = ranks;
      both.insert(both.end(), others.begin(), others.end());
      keep_together(both);
    }
  }
}

}  // namespace ckpt::internal
