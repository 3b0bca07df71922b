#pragma once

#include <functional>
#include <string>
#include <vector>

#include "foreign/items.hpp"

// Finds which entries of a folder are another tool's checkpoints, and which of them belong together.
namespace ckpt::internal {

// `root` is the run's folder, and `folder` that or one that a rollback made.
ForeignItem unexamined_item(const Path& root, const Path& folder, const std::string& name);

// Returns null unless the path is a folder that shows the signs of a known tool.
const FolderLayout* layout_of_entry(FileSystem& fs, const Path& path);

struct NamedItem {
  ForeignItem item;
  SeriesName name;
};

// Returns the checkpoints by series and number. It opens no file, so they are not examined.
std::vector<NamedItem> group_entries(const ForeignRun& run, const Path& folder);

// Returns the examined checkpoints. If `is_wanted` is given, it opens and returns just those that it accepts.
std::vector<ForeignItem> scan_folder(const ForeignRun& run, const Path& folder,
                                     const std::function<bool(const ForeignItem&)>& is_wanted = {});

}  // namespace ckpt::internal
