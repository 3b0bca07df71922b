#include "store/removal.hpp"

#include <cerrno>

#include "base/names.hpp"
#include "formats/native/manifest.hpp"

namespace ckpt::internal {

void remove_leftover(const Context& context, const std::string& name) {
  FileSystem& fs = *context.fs;
  const Path folder = context.directory / name;
  try {
    // The process that removed the manifest may have died before it made the removal durable.
    sync_directory(fs, folder);
    for (const std::string& file : fs.list(folder)) {
      if (file != origin_name && file != manifest_name && is_checkpoint_file(file))
        remove_file_if_there(fs, folder / file);
    }
    sync_directory(fs, folder);
    remove_file_if_there(fs, folder / origin_name);
    fs.remove_directory(folder);
  } catch (const SystemError& error) {
    // The folder may be gone already. It stays if a user has put files of their own into it.
    if (error.number() != ENOENT && error.number() != ENOTEMPTY && error.number() != EEXIST) throw;
  }
}

bool remove_checkpoint(const Context& context, const std::string& name) {
  const Path manifest = context.directory / name / manifest_name;
  try {
    const Lock readers_out = take_lock(*context.fs, manifest, LockMode::exclusive, false);
    if (!readers_out) return false;
    context.fs->remove_file(manifest);
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
  }
  remove_leftover(context, name);
  return true;
}

}  // namespace ckpt::internal
