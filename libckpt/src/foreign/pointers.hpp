#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "foreign/items.hpp"

// A pointer file is a small text, such as last_checkpoint or latest, in which a tool notes a checkpoint. It
// holds a path, a name, a tag such as global_step500, or a number.
namespace ckpt::internal {

struct Pointer {
  std::string name;
  std::string text{};
  std::string problem{};  // Why it is unknown what the file names, or empty.
  bool is_link = false;   // It is a symbolic link, and `text` is its target.

  // The reason why its checkpoint is kept.
  std::string naming() const { return name + (is_link ? " links to it" : " names it"); }
};

std::vector<Pointer> read_pointers(const Context& context);

// Whether the name leaves no doubt that a tool resumes from what the pointer names.
bool is_resumed_from(const Pointer& pointer);

// Returns the symbolic links that a tool resumes through, such as latest-rank0.pt.
std::vector<Pointer> read_resume_links(const Context& context);

// Returns the positions of the checkpoints that the text names. The folder in a path is ignored, because the
// run may have been moved. Rolled-back checkpoints are returned only if the text names no live one.
std::vector<std::size_t> named_by(std::string_view text, std::span<const ForeignItem> items);

// Returns the pointer's text with `to` in the place of `from`. Returns nothing unless the file's name shows
// that a tool resumes from it, and its whole text is one path, tag or number.
std::optional<std::string> redirected(const Pointer& pointer, const ForeignItem& from, const ForeignItem& to);

}  // namespace ckpt::internal
