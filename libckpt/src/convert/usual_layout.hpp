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

// Throws ErrorCode::not_found for a name that chooses nothing. With no names, all is chosen.
Map select_parts(const Map& state, const std::vector<std::string>& only, const std::string& id);

// Counts bytes for a ProgressReport.
inline Tick ticks_toward(std::uint64_t total,
                         const std::function<void(std::uint64_t, std::uint64_t)>& report) {
  return [total, report, done = std::make_shared<std::uint64_t>(0)](std::uint64_t bytes) {
    if (report) report(std::min(*done += bytes, total), total);
  };
}

// Of its tensors, tied ones once.
std::uint64_t tensor_bytes_in(const Value& tree);

}  // namespace ckpt::internal
