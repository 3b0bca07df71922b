#include "api/events.hpp"

#include "api/access.hpp"
#include "store/backend.hpp"

namespace ckpt::internal {

std::function<std::vector<Json>()> read_events(const Store& store) {
  return Access::backend_of(store).events();
}

EventReader follow_events(const std::filesystem::path& directory) {
  // The trainer that writes these events gives any warning about the path.
  return EventReader({directory_to_write(directory, Log::silent())}, 0);
}

}  // namespace ckpt::internal
