#include "foreign/write_order.hpp"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

namespace ckpt::internal {
namespace {

using Files = std::span<ForeignItem* const>;
using Pause = Timestamp::duration;

constexpr std::uint64_t slow_copy_bytes_per_second = 10'000'000;
constexpr std::uint64_t fast_copy_bytes_per_second = 100'000'000;

// cp and rsync go by name, and so write 10 before 2. A second run may happen to do the same, but it leaves a
// gap between its own numbers and those of the first.
bool is_copied_by_name(Files by_time) {
  if (!std::ranges::is_sorted(by_time, {}, [](const ForeignItem* it) { return it->info.id; })) return false;
  std::int64_t widest_rise = 0;
  for (std::size_t position = 1; position < by_time.size(); ++position)
    widest_rise = std::max(widest_rise, by_time[position]->info.step - by_time[position - 1]->info.step);
  const ForeignItem& last = *by_time.back();
  return std::ranges::any_of(by_time, [&](const ForeignItem* it) {
    return it->place > last.place && it->info.step - last.info.step <= widest_rise;
  });
}

enum class Order : std::uint8_t { like_runs, unclear, scrambled };

// Each run writes a row of rising numbers. It overwrites the low numbers of the run before it, so the rows
// are usually stacked: each lies wholly below the one before.
Order order_of(Files by_time) {
  if (is_copied_by_name(by_time)) return Order::scrambled;
  std::size_t drops = 0;
  bool is_stacked = true;
  const ForeignItem *row_start = by_time[0], *row_above = nullptr;
  for (std::size_t position = 1; position < by_time.size(); ++position) {
    if (by_time[position]->place < by_time[position - 1]->place) {
      ++drops;
      row_above = std::exchange(row_start, by_time[position]);
    }
    if (row_above && by_time[position]->place > row_above->place) is_stacked = false;
  }
  // Numbers that only fall may be a few runs that were each pruned to one file, or else a copy in reverse.
  const bool only_falls = drops + 1 == by_time.size();
  if (drops == 1 || (is_stacked && !only_falls)) return Order::like_runs;
  return drops == 2 || (only_falls && drops == 3) ? Order::unclear : Order::scrambled;
}

Pause median_pause(Files by_time) {
  std::vector<Pause> pauses;
  for (std::size_t position = 1; position < by_time.size(); ++position)
    pauses.push_back(by_time[position]->modified - by_time[position - 1]->modified);
  std::ranges::sort(pauses);
  return pauses[(pauses.size() - 1) / 2];
}

// Returns how much longer it took to write the files after the first than it would take to copy them.
Pause time_beyond_copying(Files written, std::uint64_t bytes_per_second) {
  std::uint64_t bytes = 0;
  for (const ForeignItem* it : written.subspan(1)) bytes += it->info.bytes;
  return written.back()->modified - written.front()->modified -
         std::chrono::seconds(bytes / bytes_per_second);
}

// `row` is the last file before the numbers fell, and then the files that rise from there.
bool is_row_of_later_run(Files row, Order order, Pause usual_pause) {
  // A copy keeps its pace, however slow that is.
  const Pause pause = time_beyond_copying(row.last(2), slow_copy_bytes_per_second);
  if (pause >= std::chrono::minutes(1) && pause / 10 >= usual_pause) return true;
  if (order == Order::scrambled) return false;
  if (order == Order::unclear)
    return time_beyond_copying(row, slow_copy_bytes_per_second) >= std::chrono::hours(1);
  return time_beyond_copying(row, fast_copy_bytes_per_second) >= std::chrono::seconds(1) ||
         row.back()->modified - row.front()->modified >= std::chrono::hours(1);
}

}  // namespace

std::size_t size_of_first_run(Files by_time) {
  if (by_time.size() < 2) return by_time.size();
  const Order order = order_of(by_time);
  const Pause usual_pause = median_pause(by_time);
  const ForeignItem* highest = by_time[0];
  std::size_t row_start = 0;
  for (std::size_t position = 1; position < by_time.size(); ++position) {
    const ForeignItem* item = by_time[position];
    if (item->place < by_time[position - 1]->place) row_start = position;
    if (item->place >= highest->place) {
      highest = item;
    } else if (item->planned_steps != highest->planned_steps ||
               is_row_of_later_run(by_time.subspan(row_start - 1, position - row_start + 2), order,
                                   usual_pause)) {
      // The whole row counts, because a run's first checkpoints may come too soon to be told from a copy.
      return row_start;
    }
  }
  return by_time.size();
}

}  // namespace ckpt::internal
