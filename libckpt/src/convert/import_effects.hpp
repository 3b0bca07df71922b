#pragma once

#include <string>
#include <vector>

#include "ckpt/store.hpp"
#include "store/catalog.hpp"

// What an import does to the checkpoints that a run already has.
namespace ckpt::internal {

// A checkpoint that has parts that an import lacks.
struct FullerCheckpoint {
  std::string id;
  std::string parts;  // As text, such as "optimizer, scheduler".
};

// An import of weights alone must not push the last checkpoint that can be resumed out of the policy's
// window. That is the newest good one, or a newer one whose missing files are still to come. Returns those
// that are not pinned yet.
std::vector<FullerCheckpoint> checkpoints_to_pin(const Catalog& catalog, const Map& imported);

// For a dry run: logs what the import would pin and delete, and returns the checkpoint that it would add.
CheckpointInfo foresee_import(const Context& context, const Map& imported, const Metadata& metadata,
                              std::uint64_t bytes);

}  // namespace ckpt::internal
