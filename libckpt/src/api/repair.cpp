#include "api/repair.hpp"

#include "base/user_path.hpp"
#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "mirror/sync.hpp"
#include "store/locate.hpp"

namespace ckpt::internal {

RepairReport repair_run(const std::filesystem::path& directory, bool dry_run) {
  const Context context{path_or_url_to_read(directory, Log())};
  if (is_mirror(context)) {
    fail(ErrorCode::invalid_argument,
         "{} is a mirror; check it with `ckpt verify`, and the run's trainer or `ckpt sync` then replaces "
         "its damaged files",
         url_text(directory));
  }
  if (foreign_backend(context, ""))
    fail(ErrorCode::unsupported, "{} holds another tool's checkpoints, so it has no state.json to repair",
         directory.native());
  const Context located = locate(context);
  RepairReport report = repair(located, dry_run);
  report.replaced = repair_from_mirror(located, dry_run, report.not_recovered);
  if (report.replaced.empty() || dry_run) return report;
  const Catalog mended(located);
  report.checkpoints.clear();
  for (const Item& item : mended.items()) report.checkpoints.push_back(mended.info(item));
  return report;
}

}  // namespace ckpt::internal
