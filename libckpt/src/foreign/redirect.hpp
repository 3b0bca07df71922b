#pragma once

#include <span>
#include <string>
#include <vector>

#include "foreign/pointers.hpp"

// Makes pointer files follow a rollback and its undo, because their tools resume from what they name.
namespace ckpt::internal {

struct Redirection {
  Pointer pointer;
  std::string new_text;

  void apply(const Context& context) const;
};

// Returns the changes that make the pointers to the target's series name the target. It warns of each pointer
// that names a later checkpoint and can't be rewritten.
std::vector<Redirection> redirections_to(const ForeignRun& run, std::span<const ForeignItem> items,
                                         const ForeignItem& target);

// Call this once an undo has moved the record's files back. A pointer gets its earlier text, if what that
// names is still there. Otherwise one that names a rolled-back checkpoint is set to the newest.
void restore_pointers(const ForeignRun& run, const RollbackRecord& record);

}  // namespace ckpt::internal
