#pragma once

#include <set>

#include "formats/foreign/foreign_file.hpp"

// The files of torch.save and torch::save.
namespace ckpt::internal {

bool is_pt(std::string_view head);

// The zip form and the older one. What torch::save wrote comes out as Python's state dict would be.
ForeignFile parse_pt(const Source& source);

// What torch::save wrote of a module, an optimizer or tensors, as Python would have it.
Value from_libtorch_archive(const Value& root);

// A whole pickled module as its state dict; anything else as it is.
Value as_state_dict(const Value& value);

// The tree with the nearest plain type for each that torch.load(weights_only=True) refuses, such as a tensor
// for a NumPy array. The tags that were so replaced are added to `replaced`.
Value with_plain_types(const Value& tree, std::set<std::string>& replaced);

// In the zip form. A type with no plain one is written as a dict with its tag, which parse_pt reads back.
void write_pt(const Value& tree, const ReadTensor& read, const Sink& sink);

inline constexpr const char* exported_tag_key = "__ckpt_tag__";

}  // namespace ckpt::internal
