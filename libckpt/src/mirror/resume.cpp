#include "mirror/resume.hpp"

#include <fmt/ranges.h>

#include "events/events.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "mirror/download.hpp"

namespace ckpt::internal {

const Item* MirrorResume::whole_in_mirror(const std::string& id) const {
  const Item* item = both_.catalog.named(id);
  const Item* copy = scan_->catalog().named(id);
  if (!item || !copy || !copy->is_sound()) return nullptr;
  return !item->entry.identity() || *item->entry.identity() == *copy->entry.identity() ? copy : nullptr;
}

void MirrorResume::fetch(const std::string& id) {
  const Context& local = link_.local;
  const Item* copy = whole_in_mirror(id);
  if (!copy || local.fs->status(local.directory / id / manifest_name)) return;
  if (local.fs->free_bytes(local.directory) < 2 * copy->entry.bytes) return;  // The next save needs room too.
  local.log.info("fetching {} from {}", id, link_.mirror.address().text);
  download(local, link_.mirror, *scan_, *copy, Download::quick);
}

bool MirrorResume::mend(const std::string& id, const std::string& problem) {
  const Context& local = link_.local;
  const Item* copy = whole_in_mirror(id);
  if (!copy) return false;
  const Change damage{.kind = Change::Kind::damage, .id = id, .sequence = copy->sequence, .problem = problem};
  try {
    if (!local.fs->status(local.directory / id / manifest_name)) return both_.view->stop_using_parts(id);
    const std::vector<std::string> replaced = download(local, link_.mirror, *scan_, *copy, Download::checked);
    if (replaced.empty()) return false;
    const std::string detail = fmt::format("{} has been replaced from the mirror", fmt::join(replaced, ", "));
    local.log.warn("{} was damaged: {}; {}", id, problem, detail);
    note_event(local, "repaired", id, detail);
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
  }
  link_.mirror.publish(*scan_, damage);
  return false;
}

void read_from_mirror(const Link& link, const std::string& id, std::size_t workers,
                      const std::function<void(TensorReader&, const Metadata&)>& use) {
  const auto view = link.mirror.view_with(link.local, MirrorFiles{link.mirror.remote().list(id)});
  const Path folder = link.local.directory / id;
  const auto text = read_file(*view, folder / manifest_name, limits::json_bytes);
  if (!text)
    fail(ErrorCode::io,
         "rank 0 is reading {}, but this rank finds it neither on its own disk nor in the mirror",
         folder.native());
  const Manifest manifest = parse_manifest(*text);
  while (true) {
    try {
      TensorReader reader(open_files(*view, folder, manifest), workers);
      return use(reader, manifest.metadata);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::damaged || !view->stop_using_parts(id)) throw;
    }
  }
}

}  // namespace ckpt::internal
