#pragma once

#include <map>

#include "formats/foreign/foreign_file.hpp"

namespace ckpt::internal {

bool is_safetensors(std::string_view head);

// The root is a map of tensors, and the config is the file's metadata.
ForeignFile parse_safetensors(const Source& source);

// Refuses a name or a dtype that the format can't hold before it writes anything. A tied tensor is written
// under each of its names, since the format has no ties.
void write_safetensors(std::vector<std::pair<std::string, SavedTensor>> tensors,
                       const std::map<std::string, std::string>& metadata, const ReadTensor& read,
                       const Sink& sink);

}  // namespace ckpt::internal
