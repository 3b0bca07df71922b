#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

// Parses the names of other tools' checkpoints, with no I/O. A series is the set of checkpoints whose names
// differ only in the step, the epoch and the metrics.
namespace ckpt::internal {

enum class Layout : std::uint8_t {
  file,
  llmc,          // model_N.bin, state_N_RANK.bin and DONE_N
  hugging_face,  // the folder checkpoint-N
};

struct SeriesName {
  Layout layout = Layout::file;
  std::string series{};   // The name, with {step}, {epoch} and * for the parts that change.
  std::int64_t step = 0;  // This is the epoch if the name has no step.
  std::optional<std::int64_t> epoch{};
  Metrics metrics{};
  bool has_bare_number = false;  // The name does not say that its number counts steps or epochs.
  // One of its words has another meaning too: "ep" is also the expert-parallel rank, and "batch" a size.
  bool has_ambiguous_word = false;
  std::optional<std::int64_t> sure_count{};  // Beside such a word, the name's other count.
};

// A number counts only after a word such as "epoch", so resnet18.pt and resnet50.pt do not form a series.
std::optional<SeriesName> recognize_name(std::string_view name);

// `pattern` must contain {step} or {epoch}, and may use * for any text. Throws ErrorCode::invalid_argument
// for an invalid pattern.
std::optional<SeriesName> match_pattern(std::string_view name, std::string_view pattern);

// Returns a pattern that matches the names of the series, if there is one. It may match other names too.
std::optional<std::string> pattern_for(std::string_view series);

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

// Returns whether Hugging Face's Trainer writes a file of this name into checkpoint-N. A prune deletes
// nothing else there, except the model card that PEFT writes.
bool is_trainer_file(std::string_view name);

}  // namespace ckpt::internal
