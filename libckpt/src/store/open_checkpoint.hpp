#pragma once

#include <memory>

#include "pipeline/tensor_reader.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

// Holds a shared lock on the manifest, which keeps pruners away.
class OpenCheckpoint {
 public:
  // Goes by the files, not by damage on record. Throws ErrorCode::not_found if it has just been deleted.
  OpenCheckpoint(const Catalog& catalog, const Item& item, std::size_t workers);

  CheckpointInfo info;
  Lock lock;
  TensorReader reader;
};

// Notes damage in state.json, or with an empty `problem` takes the note away. Only warns if it can't.
void record_damage(Catalog& catalog, const std::string& name, const std::string& problem);

// Reads every byte, and returns the checkpoint's info with what was found.
CheckpointInfo verify_item(const Catalog& catalog, const Item& item);

}  // namespace ckpt::internal
