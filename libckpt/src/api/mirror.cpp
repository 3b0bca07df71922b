#include "api/mirror.hpp"

#include <algorithm>

#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "mirror/arrivals.hpp"
#include "mirror/backend.hpp"
#include "store/repair.hpp"

namespace ckpt::internal {

std::optional<MirrorSummary> mirror_summary(const Store& store) {
  const Context context{store.directory(), Log::silent()};
  const auto record = is_mirror(context) ? std::nullopt : read_mirror_record(context);
  if (!record || record->is_copy || record->address.empty()) return std::nullopt;
  const Catalog catalog = catalog_for_reading(context);
  MirrorSummary summary{record->address, not_arrived(catalog).size()};
  for (const MirroredCheckpoint& it : catalog.live_elsewhere()) {
    if (it.place == MirroredCheckpoint::Place::mirror) summary.only_there.insert(it.id);
  }
  return summary;
}

SyncReport sync_paths(const std::filesystem::path& from, const std::filesystem::path& to, const Logger& log,
                      const ProgressReport& progress) {
  const auto context_for = [&](const Path& given) {
    const Path path = path_or_url_to_read(given, Log(log));
    Context context{is_url(path) ? path : normalized(path), Log(log)};
    if (!is_url(path) && foreign_backend(context, ""))
      fail(ErrorCode::unsupported,
           "{} holds another tool's checkpoints, which can't be synced; add one to a run with `ckpt import`, "
           "and sync that run",
           given.native());
    return context;
  };
  return sync_run(context_for(from), context_for(to), progress);
}

}  // namespace ckpt::internal
