#pragma once

#include <set>

#include "formats/foreign/foreign_file.hpp"

// Reading and writing the files of torch.save and torch::save.
namespace ckpt::internal {

bool is_pt(std::string_view head);

// Parses either the zip form or the legacy form. A file from torch::save is converted to the state dict that
// Python would have saved.
ForeignFile parse_pt(const Source& source);

// Converts the archive that torch::save wrote for a module, an optimizer or tensors to Python's layout.
Value from_libtorch_archive(const Value& root);

// Returns the state dict of a whole pickled module. An OrderedDict becomes a plain map, and any other value
// is returned as it is.
Value as_state_dict(const Value& value);

// Replaces types that torch.load(weights_only=True) refuses by the nearest plain type, such as a NumPy array
// by a tensor. The tags of the replaced nodes are added to `replaced`.
Value with_plain_types(const Value& tree, std::set<std::string>& replaced);

// Writes `tree` in the zip form. A type with no plain equivalent is written as a dict that holds its tag
// under `exported_tag_key`, and parse_pt() turns that back into a tagged node.
void write_pt(const Value& tree, const ReadTensor& read, const Sink& sink);

inline constexpr const char* exported_tag_key = "__ckpt_tag__";

}  // namespace ckpt::internal
