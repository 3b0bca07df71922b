#pragma once

#include <span>
#include <string>
#include <vector>

#include "foreign/items.hpp"

// Judges whether the files of a series are successive checkpoints of one run. It does no I/O.
namespace ckpt::internal {

// Whole checkpoints of one series. The live ones come first, by number.
struct Series {
  std::string name;
  std::vector<ForeignItem*> items{};

  std::vector<ForeignItem*> live() const;
};

// Returns the whole checkpoints among `items`, which are in the order of ForeignRun::items().
std::vector<Series> series_in(std::span<ForeignItem> items);

// Returns whether the series' numbers are shown to count steps or epochs. The number in model_2.pt may as
// well count ranks, folds or the models of one checkpoint.
bool counts_progress(const Series& series, std::span<const Series> all);

// Returns why the series may mix runs that can't be told apart, or an empty string if nothing suggests it.
std::string sign_of_mixed_runs(const Series& series, std::span<const Series> all);

// Splits the series wherever a trainer started again from a lower number. The runs come oldest first, and the
// rolled-back checkpoints go with the last.
std::vector<Series> split_into_runs(const Series& series);

}  // namespace ckpt::internal
