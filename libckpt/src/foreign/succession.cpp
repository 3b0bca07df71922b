#include "foreign/succession.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "foreign/series.hpp"
#include "foreign/write_order.hpp"

namespace ckpt::internal {
namespace {

using ItemSpan = std::span<ForeignItem* const>;

// Returns whether a count in the files follows the number in their names. It is not enough that it rises,
// because separate models that were stopped early may do so by chance.
bool follows_number(ItemSpan items, std::optional<std::int64_t> ForeignItem::* count) {
  if (!std::ranges::all_of(items, [&](const ForeignItem* it) { return (it->*count).has_value(); }))
    return false;
  // Many trainers store the step that comes next, or count from 0 in one place and from 1 in the other.
  const auto offset = [&](const ForeignItem* it) { return *(it->*count) - it->info.step; };
  if (std::ranges::all_of(items, [&](const ForeignItem* it) {
        return std::abs(offset(it)) <= 1 && offset(it) == offset(items[0]);
      }))
    return true;
  // Otherwise the name may count saves, which come at a fixed interval.
  const auto interval = [&](const ForeignItem* it) {
    return static_cast<double>(*(it->*count) - *(items[0]->*count)) /
           static_cast<double>(it->info.step - items[0]->info.step);
  };
  return items.size() >= 3 && std::ranges::all_of(items.subspan(1), [&](const ForeignItem* it) {
           return it->info.step > items[0]->info.step && interval(it) > 0 &&
                  interval(it) == interval(items[1]);
         });
}

// Returns whether two files differ only in a number that need not count progress, as model_step100_ep0.pt and
// model_step100_ep1.pt do. Different epochs in their contents would show that it does.
bool repeats_a_count(ItemSpan items) {
  std::set<std::pair<std::optional<std::int64_t>, std::optional<std::int64_t>>> moments;
  return std::ranges::any_of(items, [&](const ForeignItem* it) {
    const std::optional<std::int64_t> count = it->sure_count ? it->sure_count : it->stated_step;
    return it->has_ambiguous_word && (count || it->stated_epoch) &&
           !moments.emplace(count, it->stated_epoch).second;
  });
}

// checkpoint_100_0.pt and checkpoint_100_1.pt look like fairseq's, but its updates count on from 1 through
// all epochs.
bool contradicts_layout(ItemSpan items) {
  const auto does_not_rise = [](const ForeignItem* a, const ForeignItem* b) {
    return b->info.step <= a->info.step;
  };
  return !items.empty() && items[0]->name_layout && !items[0]->name_layout->required_file.empty() &&
         items[0]->info.series.find("{epoch}_{step}") != std::string::npos &&
         (items[0]->info.step == 0 || std::ranges::adjacent_find(items, does_not_rise) != items.end());
}

bool shows_progress(ItemSpan items) {
  return !contradicts_layout(items) && !repeats_a_count(items) &&
         (std::ranges::none_of(items, &ForeignItem::has_bare_number) ||
          follows_number(items, &ForeignItem::stated_step) ||
          follows_number(items, &ForeignItem::stated_epoch));
}

}  // namespace

std::vector<ForeignItem*> Series::live() const {
  std::vector<ForeignItem*> found;
  std::ranges::copy_if(items, std::back_inserter(found), [](const ForeignItem* it) { return it->info.live; });
  return found;
}

std::vector<Series> series_in(std::span<ForeignItem> items) {
  std::map<std::string, std::vector<ForeignItem*>> by_name;
  for (ForeignItem& item : items) {
    if (item.info.status == Status::ok) by_name[item.info.series].push_back(&item);
  }
  std::vector<Series> all;
  all.reserve(by_name.size());
  for (auto& [name, members] : by_name) all.push_back({name, std::move(members)});
  return all;
}

bool counts_progress(const Series& series, std::span<const Series> all) {
  const std::vector<ForeignItem*> live = series.live();
  if (shows_progress(live)) return true;
  // An optimizer's files state no step. They still count if they have exactly the numbers of another series
  // that is shown to count steps.
  return is_companion(series.name) && std::ranges::any_of(all, [&](const Series& other) {
           const std::vector<ForeignItem*> theirs = other.live();
           return std::ranges::equal(live, theirs, {}, &ForeignItem::place, &ForeignItem::place) &&
                  shows_progress(theirs);
         });
}

std::string sign_of_mixed_runs(const Series& series, std::span<const Series> all) {
  const std::vector<ForeignItem*> live = series.live();
  if (const auto twin = std::ranges::adjacent_find(live, {}, &ForeignItem::place); twin != live.end())
    return fmt::format("{} and {} have the same number", twin[0]->info.id, twin[1]->info.id);
  const std::string plain_name = without_version(series.name);
  for (const Series& other : all) {
    if (other.name != series.name && without_version(other.name) == plain_name)
      return fmt::format("there is also {}", other.name);
  }
  return {};
}

std::vector<Series> split_into_runs(const Series& series) {
  std::vector<ForeignItem*> by_time = series.live();
  if (by_time.empty()) return {series};
  std::ranges::stable_sort(by_time, {}, &ForeignItem::modified);
  std::vector<Series> runs;
  for (ItemSpan rest = by_time; !rest.empty(); rest = rest.subspan(runs.back().items.size())) {
    const ItemSpan run = rest.first(size_of_first_run(rest));
    runs.push_back({series.name, {run.begin(), run.end()}});
    std::ranges::stable_sort(runs.back().items, {}, &ForeignItem::place);
  }
  std::ranges::copy_if(series.items, std::back_inserter(runs.back().items),
                       [](const ForeignItem* it) { return !it->info.live; });
  return runs;
}

}  // namespace ckpt::internal
