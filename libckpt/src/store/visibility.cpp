#include "store/visibility.hpp"

#include <algorithm>

namespace ckpt::internal {

bool wait_until_visible(const std::function<bool()>& is_visible, double seconds) {
  const double deadline = steady_seconds() + seconds;
  for (double pause = 0.001; !is_visible(); pause = std::min(2 * pause, 1.0)) {
    if (steady_seconds() >= deadline) return false;
    sleep_seconds(pause);
  }
  return true;
}

bool has_size(FileSystem& fs, const Path& path, std::uint64_t size) {
  if (const auto status = fs.status(path); status && status->size == size) return true;
  try {
    return fs.open(path)->size() == size;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    return false;
  }
}

}  // namespace ckpt::internal
