#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// The two tables of what other tools write: how they name checkpoints, and what they put into a checkpoint's
// folder. Names that need no row, such as epoch_9.pth, are read by the rules in foreign/series.hpp.
namespace ckpt::internal {

// The contents of a checkpoint's folder. Its paths are relative to that folder, and may have wildcards.
struct FolderLayout {
  std::string_view tool;
  std::vector<std::string> signs;  // Any of these names in a folder shows that this tool wrote it.
  // The checkpoint is incomplete without one of these, so a prune deletes that first.
  std::vector<std::string> markers;
  std::vector<std::string> files;  // A prune deletes nothing else. # stands for a number.
  // The marker is not written last, so only the other checkpoints show whether files are missing.
  bool may_lack_files = true;
};

const FolderLayout& trainer_layout();  // Hugging Face's Trainer
const FolderLayout& accelerate_layout();

// Only a user's pattern makes a checkpoint of a folder that no tool is known for. All of its files count.
const FolderLayout& unknown_layout();

// Returns null if no tool is known to write a folder with these entries.
const FolderLayout* layout_of_folder(std::span<const std::string> names);

bool is_marker_of(const FolderLayout& layout, const std::string& path);
bool is_file_of(const FolderLayout& layout, std::string_view path);
bool may_hold_files_of(const FolderLayout& layout, std::string_view subfolder);

// The names of a tool's checkpoints in the run's folder.
struct NameLayout {
  std::string_view tool;
  // The entries that together are one checkpoint, as patterns. A folder's ends in a slash. The first names
  // the series.
  std::vector<std::string_view> names;
  // Other programs use such names too, so the row applies only if the run's folder has this file.
  std::string_view required_file{};
  // The tool resumes from this copy of its newest checkpoint, or of that checkpoint's file `copied_file`.
  std::string_view copy{};
  std::string_view copied_file{};
  const FolderLayout* contents = nullptr;  // What a folder is taken for if it shows no tool's signs.
  bool has_bare_number = false;            // See SeriesName.
};

std::span<const NameLayout> name_layouts();

inline constexpr std::string_view llmc_tool = "llm.c";
inline bool is_llmc(const NameLayout* layout) { return layout && layout->tool == llmc_tool; }

}  // namespace ckpt::internal
