#include "api/files.hpp"

#include "formats/fail.hpp"
#include "fs/files.hpp"
#include "mirror/address.hpp"

namespace ckpt::internal {
namespace {

// The Store that opens the path afterwards gives any warning about it.
Path as_store_reads(const Path& path) { return path_or_url_to_read(path, Log::silent()); }

}  // namespace

bool path_exists(const Path& path) {
  return try_status(real_file_system(), as_store_reads(path)).has_value();
}

bool is_file(const Path& path) {
  const auto status = try_status(real_file_system(), as_store_reads(path));
  return status && status->type == FileType::regular;
}

bool is_same_file(const Path& first, const Path& second) {
  if (is_url(as_store_reads(first))) return parse_address(first).text == second;
  return is_same_file(real_file_system(), as_store_reads(first), as_store_reads(second));
}

void require_exists(const Path& path) {
  if (!real_file_system().status(path)) fail(ErrorCode::not_found, "{} does not exist", path.native());
}

void write_output_file(const Path& path, std::string_view content) {
  create_directories(real_file_system(), path.parent_path());
  PendingFile(real_file_system(), path, content, Owner::caller).publish();
}

}  // namespace ckpt::internal
