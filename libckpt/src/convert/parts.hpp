#pragma once

#include <string>
#include <vector>

#include "ckpt/value.hpp"

namespace ckpt::internal {

// Returns the parts of `state` that `only` names, or all of it if `only` is empty. A name may have the
// wildcards of a shell, and * also stands for dots. Throws ErrorCode::not_found for a name that selects
// nothing.
Map select_parts(const Map& state, const std::vector<std::string>& only, const std::string& id);

}  // namespace ckpt::internal
