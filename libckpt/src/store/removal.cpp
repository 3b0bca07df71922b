#include "store/removal.hpp"

#include <algorithm>
#include <cerrno>

#include "base/names.hpp"
#include "base/work.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"

namespace ckpt::internal {
namespace {

// Some file systems need free space to rename.
void rename_or_remove(FileSystem& fs, const Path& file, const Path& new_name) {
  try {
    fs.rename(file, new_name);
  } catch (const SystemError& error) {
    if (error.code() != ErrorCode::no_space) throw;
    fs.remove_file(file);
  }
}

// The digits in the name of a deletion's marker begin with these.
constexpr std::string_view deletion_digits = "de1e7ed0";

// Renames the file to `marker`. Returns false if the file is not there.
bool claim(FileSystem& fs, const Path& file, const Path& marker) {
  try {
    rename_or_remove(fs, file, marker);
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
    // NFS repeats a request whose answer was lost, and then reports that the source is gone.
    return fs.status(marker).has_value();
  }
  return true;
}

// Each kind of file is durably gone before the next, so that a crash leaves a folder that is provably a
// leftover.
void clear_folder(FileSystem& fs, const Path& folder) {
  try {
    sync_directory(fs, folder);
    const std::vector<std::string> names = fs.list(folder);
    for (const std::string& file : names) {
      if (is_checkpoint_file(file) && file != origin_name && file != manifest_name && !is_marker(file))
        remove_file_if_there(fs, folder / file);
      ++work_counts().disk;
    }
    sync_directory(fs, folder);
    remove_file_if_there(fs, folder / origin_name);
    sync_directory(fs, folder);
    for (const std::string& file : names) {
      if (is_marker(file)) remove_file_if_there(fs, folder / file);
    }
    fs.remove_directory(folder);
  } catch (const SystemError& error) {
    // The folder may be gone already. It stays if a user has put files of their own into it.
    if (error.number() != ENOENT && error.number() != ENOTEMPTY && error.number() != EEXIST) throw;
  }
}

}  // namespace

Path new_save_marker(const Path& folder) {
  return folder / fmt::format("{}.{}.tmp", manifest_name, random_hex());
}

Path new_deletion_marker(const Path& folder) {
  return folder / fmt::format("{}.{}{}.tmp", manifest_name, deletion_digits,
                              random_hex().substr(deletion_digits.size()));
}

bool is_marker(std::string_view name) { return is_temporary_of(name, manifest_name); }

bool is_deletion_marker(std::string_view name) {
  return is_marker(name) && name.substr(manifest_name.size() + 1).starts_with(deletion_digits);
}

// The marker is renamed first. If a removal finds no file, a pruner may have taken it, or NFS may have
// repeated the request; a rename leaves a name that tells which.
void remove_save_marker(FileSystem& fs, const Path& marker) {
  const Path renamed = new_save_marker(marker.parent_path());
  if (!claim(fs, marker, renamed))
    fail(ErrorCode::not_found, "another process has removed {}", marker.parent_path().native());
  remove_file_if_there(fs, renamed);
}

bool shows_uncommitted(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, is_marker) && std::ranges::count(names, manifest_name) == 0;
}

// The listing may come from a cache. A rename reaches the real folder, so it fails if the save has committed
// since. If it succeeds, the save can no longer commit, because it needs its marker for that.
bool remove_leftover(const Context& context, const std::string& name) {
  FileSystem& fs = *context.fs;
  const Path folder = context.directory / name;
  if (!fs.status(folder)) return true;
  const std::vector<std::string> names = fs.list(folder);
  if (!shows_uncommitted(names)) return false;
  for (const std::string& file : names) {
    if (is_marker(file) && !claim(fs, folder / file, new_deletion_marker(folder))) return false;
  }
  clear_folder(fs, folder);
  return true;
}

bool remove_checkpoint(const Context& context, const std::string& name) {
  const Path folder = context.directory / name;
  try {
    const Lock readers_out = take_lock(*context.fs, folder / manifest_name, LockMode::exclusive, false);
    if (!readers_out) return false;
    claim(*context.fs, folder / manifest_name, new_deletion_marker(folder));
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
  }
  clear_folder(*context.fs, folder);
  return true;
}

}  // namespace ckpt::internal
