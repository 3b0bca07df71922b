#pragma once

#include "store/catalog.hpp"

namespace ckpt::internal {

// Notes damage in state.json, or with an empty `problem` takes the note away. Only warns if it can't.
void record_damage(Catalog& catalog, const std::string& name, const std::string& problem);

// Reads every byte, and returns the checkpoint's info with what was found.
CheckpointInfo verify_item(const Catalog& catalog, const Item& item);

// The same, and puts it on record.
CheckpointInfo verify_and_record(Catalog& catalog, const Item& item);

// The same. If it is damaged, so may be those that share a file with it; the ones that are follow it.
std::vector<CheckpointInfo> verify_with_sharers(Catalog& catalog, const Item& item);

}  // namespace ckpt::internal
