#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "ckpt/convert.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "store/usual_layout.hpp"

// What the export to a file and the export to a folder have in common.
namespace ckpt::internal {

using NamedTensors = std::vector<std::pair<std::string, SavedTensor>>;

// The checkpoint that an export reads from.
//
// Invariant: parts() has the tensors with the dtype that they are exported in, and reader() gives their bytes
// in that dtype.
class ExportSource {
 public:
  ExportSource(const Checkpoint& checkpoint, const ExportOptions& options);

  const UsualLayout& layout() const { return layout_; }
  const Map& parts() const { return parts_; }  // Those that `only` selects.
  const Log& log() const { return log_; }

  // Checks the source, and announces the tensors in the order in which they will be read.
  ReadTensor reader(const std::vector<SavedTensor>& tensors, std::uint64_t total_bytes);

  // Call this once all is written.
  void warn_of_overflow() const;

 private:
  Value cast(const Value& value);
  void read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed);

  Contents& contents_;
  const ExportOptions& options_;
  Log log_;
  UsualLayout layout_;
  Map parts_;
  std::map<std::size_t, SavedTensor> originals_;  // By the id of the tensor that is cast from each.
  Bytes buffer_;
  bool has_overflowed_ = false;
};

// Adds the tensors below `value` with their dotted paths, and counts the other values in `others`. Throws for
// a tensor that safetensors can't hold.
void collect_tensors(const Value& value, const std::string& path, NamedTensors& tensors, std::size_t& others);

// Writes what from_pretrained() opens, and returns the size of the files.
std::uint64_t export_model_folder(ExportSource& source, const Path& folder, const ExportOptions& options);

}  // namespace ckpt::internal
