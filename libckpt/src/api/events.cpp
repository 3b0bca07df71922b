#include "api/events.hpp"

#include "foreign/backend.hpp"
#include "formats/fail.hpp"

namespace ckpt::internal {

EventReader read_events(const Store& store) {
  const Context context{store.directory()};
  if (foreign_backend(context, ""))
    fail(ErrorCode::unsupported, "{} is another tool's, and has no events", store.directory().native());
  return EventReader(context);
}

EventReader follow_events(const std::filesystem::path& directory) {
  // The trainer that writes these events gives any warning about the path.
  return EventReader({directory_to_write(directory, Log::silent())}, 0);
}

}  // namespace ckpt::internal
