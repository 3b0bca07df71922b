#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "fs/file_system.hpp"
#include "pipeline/written.hpp"

// A tensor that an earlier checkpoint holds need not be written again. Instead, the new checkpoint gets a
// hard link to the whole data file that holds it.
namespace ckpt::internal {

// Saving fewer bytes than this is not worth making two checkpoints depend on one file.
inline constexpr std::uint64_t min_shared_bytes = std::uint64_t{1} << 20;

// The checkpoint whose files the next save may link to.
struct EarlierSave {
  Path folder;
  Written written;

  // Whether the next save looks for unchanged tensors. Looking takes an extra pass over the state, so it is
  // skipped while the last save shows too little that was unchanged.
  bool may_match = true;

  bool is_damaged = false;  // Set if one of its files failed the check after linking.
  bool is_copied = false;   // Its files are copied instead of linked.
};

// Finds the tensors that are unchanged since an earlier save, by their content hashes. Each of `tensors` must
// already have its hash. One with several pieces is judged by the first, which is good enough for
// is_worth_a_file(), but not for linking.
class Reuse {
 public:
  Reuse(const Written& earlier, const std::vector<TensorRecord>& tensors);

  // Returns whether the unchanged tensors that have not been linked are large enough to get a file of their
  // own.
  bool is_worth_a_file() const;
  bool is_unchanged(std::size_t tensor) const { return sources_[tensor] != nullptr; }

  // Links each earlier file that is nearly all unchanged, and adds it to `now`. The file is read back from
  // the disk the first time, and then on a schedule. A file that can't be linked or is damaged is skipped.
  void link_files(FileSystem& fs, EarlierSave& earlier, const std::function<Path()>& next_path, Written& now);

 private:
  bool is_worth_sharing(std::uint64_t bytes) const;
  std::vector<TensorRecord> tensors_in(const Written& earlier, std::size_t file, bool only_unused) const;

  // For each tensor, the earlier piece with the same content. It is null if the tensor has changed or has
  // been linked.
  std::vector<const Piece*> sources_;
  std::vector<const Piece*> used_;  // Every earlier piece that matched, linked or not, sorted.
  std::vector<std::uint64_t> sizes_;
  std::uint64_t changed_bytes_ = 0;
};

}  // namespace ckpt::internal
