#pragma once

#include <string>
#include <vector>

#include "store/catalog.hpp"

namespace ckpt::internal {

// Records damage in state.json, or removes the record if `problem` is empty. It only warns if that fails.
void record_damage(Catalog& catalog, const std::string& name, const std::string& problem);

// Reads every byte, and returns the checkpoint's info with what was found.
CheckpointInfo verify_item(const Catalog& catalog, const Item& item);

// Does the same as verify_item(), and records the result in state.json.
CheckpointInfo verify_and_record(Catalog& catalog, const Item& item);

// Verifies and records `item`. If it is damaged, the checkpoints that share a hard-linked file with it are
// verified too, and the damaged ones follow it in the result.
std::vector<CheckpointInfo> verify_with_linked(Catalog& catalog, const Item& item);

}  // namespace ckpt::internal
