#pragma once

#include <string>
#include <vector>

#include "ckpt/value.hpp"

namespace ckpt::internal {

// Throws ErrorCode::not_found for a name that chooses nothing. With no names, all is chosen.
Map select_parts(const Map& state, const std::vector<std::string>& only, const std::string& id);

}  // namespace ckpt::internal
