#pragma once

#include <string>
#include <vector>

#include "foreign/layouts.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "fs/files.hpp"

// Lists and opens a folder that is one checkpoint of another tool. Errors name the file.
namespace ckpt::internal {

// The paths are relative to the folder.
struct FolderListing {
  std::vector<std::string> files{};       // The tool's own files, with its markers first.
  std::vector<std::string> subfolders{};  // Those that it may have made, each before its parent.
};

// Follows no symbolic link to a folder.
FolderListing list_folder(FileSystem& fs, const Path& folder, const FolderLayout& layout);

// A model folder has weights under a name that save_pretrained() gives them.
bool is_model_folder(FileSystem& fs, const Path& folder);

// For a Trainer's folder, the config of the result names its best checkpoint in `best`, and has the run's
// `max_steps` and this step's `metrics`.
ForeignFile open_folder(FileSystem& fs, const Path& folder, const FolderLayout& layout);

}  // namespace ckpt::internal
