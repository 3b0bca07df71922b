#pragma once

#include <set>
#include <string>

#include "mirror/mirror.hpp"

// Deletes from a mirror. As in a local run, a folder without a manifest is cleared only if it has a marker;
// see store/removal.hpp. Here a marker holds the text of the manifest, and an upload's marker is named after
// the checkpoint's identity.
namespace ckpt::internal {

std::string upload_marker(const std::string& folder, const Identity& identity);

// Frees the parts of unfinished uploads into the folder, as far as its markers name the files.
void abort_uploads(const Mirror& mirror, const MirrorFiles& files, const std::string& folder);

// Removes replaced claims, the markers of finished uploads, and the files of interrupted uploads, except for
// those in the folders in `to_resume`. Only the owner may call it, and only between uploads.
void clear_after_uploads(const Mirror& mirror, const MirrorFiles& files,
                         const std::set<std::string>& to_resume);

// Judges the mirror by its policy, on what it holds itself, and deletes what that does not keep. If only one
// checkpoint to resume from would be left, that one is read back first and added to `checked`, unless it is
// in there already. The prune starts from `scan`, and calls `scan_again` if the mirror changes meanwhile.
PruneReport prune_mirror(const Mirror& mirror, std::shared_ptr<MirrorScan> scan,
                         const std::function<std::shared_ptr<MirrorScan>()>& scan_again,
                         const PruneOptions& options, std::set<std::string>& checked);

// Reads the checkpoint back, and returns whether it is whole. The result goes on the mirror's record.
bool check_and_record(const Mirror& mirror, MirrorScan& scan, const Item& item);

}  // namespace ckpt::internal
