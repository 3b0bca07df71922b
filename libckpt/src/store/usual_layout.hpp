#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/tree/tagged.hpp"
#include "store/contents.hpp"
#include "store/model_files.hpp"

namespace ckpt::internal {

// This part of an imported state keeps the file's own `epoch`, `loss` and similar values unchanged.
inline constexpr const char* imported_name = "imported";
inline constexpr const char* imported_tag = "ckpt.imported";

// An exported file keeps under this key the metadata that other tools have no name for.
inline constexpr const char* exported_metadata_name = "libckpt";

inline bool is_imported_metadata(const Value& part) {
  return part.get_if<Tagged>() && part.as<Tagged>().tag() == imported_tag;
}

// Whether libckpt has added this entry of a state for a later export. No trainer tracks it.
inline bool is_kept_for_export(const Value& part) {
  return is_imported_metadata(part) || content_if(part, model_files_name);
}

// A checkpoint of any format, with its parts and counts under our names.
struct UsualLayout {
  Map state{};
  Value config{};
  Metadata metadata{};
  std::set<std::string> known{};  // The counts that the file states, such as "step" or "epoch".
  std::vector<std::string> warnings{};
};

// A `step` that is given replaces the file's own among the imported metadata.
UsualLayout usual_layout(Contents& contents, std::optional<std::int64_t> step = std::nullopt);

// Returns the settings that an entry of another tool's checkpoint holds, if it has a config's usual name and
// no tensor.
std::optional<Value> config_in(const Key& key, const Value& value);

// Returns the value of a number, a NumPy scalar or a tensor of one element, and nothing for anything else.
std::optional<double> number_in(const Value& given, Contents& contents);

// Returns the total size of the tree's tensors. Tied tensors count once.
std::uint64_t tensor_bytes_in(const Value& tree);

}  // namespace ckpt::internal
