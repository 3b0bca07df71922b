#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/context.hpp"

// Deletes checkpoints. The caller holds the store lock. Deleting needs no free space, and removes only the
// files that libckpt writes.
//
// A missing manifest does not prove that a folder is unfinished, because a copy may not have brought it yet.
// A marker is the sign of that. It is a file with a temporary name of the manifest. A save creates one before
// any other file and removes it to commit. A deletion begins by renaming the manifest to a marker of its own
// kind, and removes that last. A save's marker is no proof by itself: a copy that was begun during the save
// and completed later keeps it.
namespace ckpt::internal {

// These return a new marker's path in `folder`.
Path new_save_marker(const Path& folder);
Path new_deletion_marker(const Path& folder);

bool is_marker(std::string_view name);
bool is_deletion_marker(std::string_view name);

// Removes a save's own marker. Throws if a pruner has claimed the folder.
void remove_save_marker(FileSystem& fs, const Path& marker);

// Whether a folder's listing has a marker and no manifest.
bool shows_uncommitted(const std::vector<std::string>& names);

// Removes a checkpoint, whether or not it has a manifest. Returns false, and does nothing, if a reader has it
// open.
bool remove_checkpoint(const Context& context, const std::string& name);

// Removes a folder only if its markers prove that it is not committed. Returns whether they did.
bool remove_leftover(const Context& context, const std::string& name);

}  // namespace ckpt::internal
