#include "api/repair.hpp"

#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "store/locate.hpp"

namespace ckpt::internal {

RepairReport repair_run(const std::filesystem::path& directory, bool dry_run) {
  if (foreign_backend({directory}, ""))
    fail(ErrorCode::unsupported, "{} is another tool's, and has no state to repair", directory.native());
  return repair(locate({directory}), dry_run);
}

}  // namespace ckpt::internal
