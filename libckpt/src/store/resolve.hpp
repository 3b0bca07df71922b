#pragma once

#include <cstdint>
#include <string_view>

#include "store/catalog.hpp"

namespace ckpt::internal {

// Finds the checkpoint of one of our own runs that a user's reference names. Throws ErrorCode::not_found.
const Item& resolve(const Catalog& catalog, std::string_view text);

// For a mid-step checkpoint, returns the good live one of the same step that was saved between two steps, if
// there is one. Otherwise returns `item`.
const Item& trained_twin(const Catalog& catalog, const Item& item);

// Returns the newest live checkpoint at this step, and prefers a sound one. Returns null if there is none.
const Item* live_at_step(const Catalog& catalog, std::int64_t step);

}  // namespace ckpt::internal
