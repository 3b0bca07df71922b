#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"
#include "foreign/layouts.hpp"

// Parses the names of other tools' checkpoints, with no I/O. A series is the set of checkpoints whose names
// differ only in the step, the epoch and the metrics.
namespace ckpt::internal {

struct SeriesName {
  std::string series{};   // The name, with {step}, {epoch} and * for the parts that change.
  std::int64_t step = 0;  // This is the epoch if the name has no step.
  std::optional<std::int64_t> epoch{};
  Metrics metrics{};
  bool has_bare_number = false;  // The name does not say that its number counts steps or epochs.
  // One of its words has another meaning too: "ep" is also the expert-parallel rank, and "batch" a size.
  bool has_ambiguous_word = false;
  std::optional<std::int64_t> sure_count{};  // Beside such a word, the name's other count.
  const NameLayout* layout = nullptr;        // Set if the name is in the table.
  std::optional<std::int64_t> rank{};
  // Entries of a series are one checkpoint if they have the same numbers and the same `set`.
  std::string set{};
};

enum class EntryType : std::uint8_t { file, folder };

// Outside the table of layouts, a number counts only after a word such as "epoch", so resnet18.pt and
// resnet50.pt do not form a series. `is_beside` says whether the run's folder has a file of that name.
std::optional<SeriesName> recognize_name(std::string_view name, EntryType type = EntryType::file,
                                         const std::function<bool(std::string_view)>& is_beside = {});

std::optional<SeriesName> recognize_by_pattern(std::string_view name, EntryType type,
                                               std::string_view pattern);

// Returns null unless the series is in the table of layouts.
const NameLayout* layout_of_series(std::string_view series);

// Returns whether a tool resumes from the newest checkpoint of both series. fairseq has one for the ends of
// epochs, and one for the steps in between.
bool is_same_line(std::string_view series, std::string_view other);

// Returns the name without a checkpoint's extension.
std::string_view stem_of(std::string_view name);

// Returns whether the text ends in a word such as "step" or "epoch", and then in nothing but punctuation.
bool announces_progress(std::string_view text);

// Returns whether `name` is the copy of this series' newest checkpoint that a trainer resumes from, such as
// last.ckpt or model_latest.pt.
bool is_latest_of(std::string_view name, std::string_view series);

// Returns the series without the "-v1" that Lightning adds to a name that is already taken.
std::string without_version(std::string_view series);

// Returns the series with # in place of each number that counts ranks or shards.
std::string without_rank(std::string_view series);

// Returns whether the series is of use only together with another series' file of the same step, as
// optimizer_{step}.pt is.
bool is_companion(std::string_view series);

}  // namespace ckpt::internal
