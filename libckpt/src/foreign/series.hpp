#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ckpt/metadata.hpp"

// What the names of other tools' checkpoints say. Pure.
namespace ckpt::internal {

enum class Layout : std::uint8_t {
  file,
  llmc,          // model_N.bin, state_N_RANK.bin and DONE_N
  hugging_face,  // the folder checkpoint-N
};

struct SeriesName {
  Layout layout = Layout::file;
  std::string series{};   // the name with {step}, {epoch} and * for what changes
  std::int64_t step = 0;  // the epoch, if the name has no step
  std::optional<std::int64_t> epoch{};
  Metrics metrics{};
};

// A number counts only behind a word such as "epoch", so resnet18.pt and resnet50.pt are no series.
std::optional<SeriesName> recognize_name(std::string_view name);

// `pattern` has {step} or {epoch}, and * for any text. Throws ErrorCode::invalid_argument if it has not.
std::optional<SeriesName> match_pattern(std::string_view name, std::string_view pattern);

// Such as last.ckpt or model_latest.pt: the copy of this series' newest that a trainer resumes from.
bool is_latest_of(std::string_view name, std::string_view series);

// Less the "-v1" that Lightning adds to a name that is taken.
std::string without_version(std::string_view series);

// Such as optimizer_{step}.pt, which is of use only with another series' file of the same step.
bool is_companion(std::string_view series);

// Within checkpoint-N: what the Trainer writes. Nothing else there is ever deleted.
bool is_trainer_file(std::string_view name);

}  // namespace ckpt::internal
