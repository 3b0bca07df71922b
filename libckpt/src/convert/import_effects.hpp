#pragma once

#include <string>
#include <vector>

#include "ckpt/store.hpp"
#include "convert/import.hpp"
#include "store/catalog.hpp"

// What an import does to the checkpoints that a run already has.
namespace ckpt::internal {

// A checkpoint that has parts or tensors that an import lacks.
struct FullerCheckpoint {
  std::string id;
  std::string parts;  // As text, such as "model.head.weight, optimizer".
};

// An import of weights alone must not make the policy delete the last checkpoint that a trainer can resume
// from. That is the newest good one that all ranks saved, or a newer one whose missing files may still
// arrive. Returns those of them that have something the import lacks, and are not pinned yet.
std::vector<FullerCheckpoint> checkpoints_to_pin(const Catalog& catalog, const Map& imported);

// For a dry run: logs and returns what the import would do. It throws where the run would refuse the import.
ImportReport preview_import(const Context& context, const Map& imported, const Metadata& metadata,
                            std::uint64_t bytes);

}  // namespace ckpt::internal
