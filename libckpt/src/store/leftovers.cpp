#include "store/leftovers.hpp"

#include <string>
#include <vector>

#include "base/names.hpp"
#include "events/events.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

// A crash while a folder is made or removed leaves it empty, or with a marker and at most a torn origin.
bool holds_nothing(const Item& item) {
  const Entry& entry = item.entry;
  return entry.status == Status::incomplete && !entry.origin && !entry.has_data && !entry.is_symlink &&
         entry.name.starts_with(folder_name(entry.step, 1));
}

bool remove_if_empty(FileSystem& fs, const Path& folder) {
  if (!fs.list(folder).empty()) return false;
  fs.remove_directory(folder);
  return true;
}

}  // namespace

void clear_leftovers(Catalog& catalog) {
  const Context& context = catalog.context();
  FileSystem& fs = *context.fs;
  std::vector<std::string> cleared;
  for (const Item& item : catalog.items()) {
    if (!item.leftover && !holds_nothing(item)) continue;
    try {
      const bool is_gone = item.entry.marker == Marker::none
                               ? remove_if_empty(fs, context.directory / item.name())
                               : remove_leftover(context, item.name());
      if (!is_gone) continue;
      cleared.push_back(item.name());
      if (!item.leftover) continue;
      context.log.warn("{} is incomplete, because a save or a deletion was interrupted; it has been removed",
                       item.name());
      note_event(context, "deleted", item.name(), "left by a writer that is gone");
    } catch (const Error& error) {
      context.log.warn("{}", error.what());
    }
  }
  catalog.reload(cleared);
  for (const std::string& name : fs.list(context.directory)) {
    if (is_stale_temporary(name)) remove_file_if_there(fs, context.directory / name);
  }
  // The last writer may have been killed between renaming its manifest and making that durable.
  if (const Item* latest = catalog.latest(); latest && latest->is_sound()) {
    sync_directory(fs, context.directory / latest->name());
  }
}

void clear_traces_of_mirror(Catalog& catalog, bool has_mirror) {
  const Context& context = catalog.context();
  if (!catalog.state().is_mirrored) return;
  remove_tree(*context.fs, context.directory / records_folder_name);
  if (has_mirror || !catalog.mirror() || !catalog.mirror()->is_copy) return;
  remove_file_if_there(*context.fs, context.directory / mirror_record_name);
  catalog.reload_state();
}

}  // namespace ckpt::internal
