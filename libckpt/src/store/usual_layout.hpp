#pragma once

#include <set>

#include "store/contents.hpp"

namespace ckpt::internal {

// The part of an imported state that keeps the file's own `epoch`, `loss` and their like, exactly as they
// were.
inline constexpr const char* imported_name = "imported";
inline constexpr const char* imported_tag = "ckpt.imported";

// Where an exported file has the metadata that other tools have no name for.
inline constexpr const char* exported_metadata_name = "libckpt";

inline bool is_imported_metadata(const Value& part) {
  return part.get_if<Tagged>() && part.as<Tagged>().tag() == imported_tag;
}

// A checkpoint of any format, under our names.
struct UsualLayout {
  Map state{};
  Value config{};
  Metadata metadata{};
  std::set<std::string> known{};  // of step, epoch, batch_index and samples
  std::vector<std::string> warnings{};
};

// A `step` that is given replaces the file's own among the imported metadata.
UsualLayout usual_layout(Contents& contents, std::optional<std::int64_t> step = std::nullopt);

// A number, a NumPy scalar or a tensor of one element.
std::optional<double> number_in(const Value& given, Contents& contents);

// Of its tensors, tied ones once.
std::uint64_t tensor_bytes_in(const Value& tree);

}  // namespace ckpt::internal
