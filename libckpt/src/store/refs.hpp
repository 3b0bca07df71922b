#pragma once

#include <string_view>

#include "store/catalog.hpp"

namespace ckpt::internal {

// A step, an id, a checkpoint's path, "latest" or "best", as people type them. Throws ErrorCode::not_found.
const Item& resolve(const Catalog& catalog, std::string_view ref);

// "100", "000100" or "step-00000100", in lower case.
std::optional<std::int64_t> step_in_ref(const std::string& word);

// The newest live checkpoint at this step; a sound one if there is one.
const Item* live_at_step(const Catalog& catalog, std::int64_t step);

}  // namespace ckpt::internal
