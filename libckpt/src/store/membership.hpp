#pragma once

#include <string>
#include <vector>

#include "store/catalog.hpp"

// Decides which folders are a store's own, and which were copied in.
namespace ckpt::internal {

bool belongs_to(const StoreState& state, const Entry& entry);

// Whether a writer of this store made the folder, so that it was not adopted.
bool is_native(const StoreState& state, const Entry& entry);

// Returns what the token of every writer in this directory begins with. A copy of the directory has another.
std::string directory_token(const Context& context);

// Until a store has written a checkpoint of its own, its history is whatever was copied into it.
void adopt_copies(const std::vector<Item>& items, StoreState& state);

}  // namespace ckpt::internal
