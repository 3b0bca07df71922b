#include "api/repair.hpp"

#include "base/user_path.hpp"
#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "store/locate.hpp"

namespace ckpt::internal {

RepairReport repair_run(const std::filesystem::path& directory, bool dry_run) {
  const Context context{path_to_read(directory, Log())};
  if (foreign_backend(context, ""))
    fail(ErrorCode::unsupported, "{} is another tool's, and has no state to repair", directory.native());
  return repair(locate(context), dry_run);
}

}  // namespace ckpt::internal
