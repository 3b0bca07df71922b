#pragma once

#include <filesystem>

#include "ckpt/store.hpp"
#include "events/events.hpp"
#include "events/history.hpp"

namespace ckpt::internal {

// Reads a run's events from the start. Throws ErrorCode::unsupported for another tool's folder.
std::function<std::vector<Json>()> read_events(const Store& store);

// Reads only the events that are written from now on.
EventReader follow_events(const std::filesystem::path& directory);

}  // namespace ckpt::internal
