#pragma once

#include <cstddef>
#include <span>

#include "foreign/items.hpp"

// Both a later run and a copy write low numbers after high ones. This tells them apart, with no I/O.
namespace ckpt::internal {

// Returns how many of the checkpoints, which are in the order of their writing, belong to the first run.
std::size_t size_of_first_run(std::span<ForeignItem* const> by_time);

}  // namespace ckpt::internal
