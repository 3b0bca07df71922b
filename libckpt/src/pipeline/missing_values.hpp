#pragma once

#include <map>
#include <string>

#include "ckpt/value.hpp"

namespace ckpt::internal {

// An adapter captures a value that can't be stored as a node with this tag, which holds the reason.
inline constexpr const char* missing_tag = "ckpt.missing";

// The reason for each such value, by its path.
using MissingValues = std::map<std::string, std::string>;
MissingValues missing_values(const Map& state);

// Lists the first few, for a message.
std::string describe_missing(const MissingValues& missing);

}  // namespace ckpt::internal
