#pragma once

#include <functional>

#include "pipeline/written.hpp"

// Tensors that an earlier checkpoint holds are not written again: its data files are linked, whole.
namespace ckpt::internal {

// Less is not worth a file that two checkpoints depend on.
inline constexpr std::uint64_t least_shared_bytes = std::uint64_t{1} << 20;

struct EarlierSave {
  Path folder;
  Written written;

  // Finding out takes a pass over the state, so it is left out for as long as the writes show no gain.
  bool may_match = true;

  bool is_damaged = false;  // set when a check has found that
};

// Compares by content. The tensors have their hashes, and at most one piece each.
class Reuse {
 public:
  Reuse(const Written& earlier, const std::vector<TensorRecord>& tensors);

  // Whether enough is unchanged, apart from what has been linked, to get a file of its own.
  bool is_worth_a_file() const;
  bool is_unchanged(std::size_t tensor) const { return sources_[tensor] != nullptr; }

  // Links each file that is nearly all unchanged, reads it back from the disk, and enters it in `now`. A file
  // that can't be linked, or is not whole, is left out.
  void link_files(FileSystem& fs, EarlierSave& earlier, const std::function<Path()>& next_path, Written& now,
                  std::size_t workers);

 private:
  bool is_worth_sharing(std::uint64_t bytes) const;
  std::vector<TensorRecord> tensors_in(const Written& earlier, std::size_t file, bool only_unused) const;

  std::vector<const Piece*> sources_;  // by tensor; null if it has changed, or has been linked
  std::vector<const Piece*> used_;     // the same as they were at first, sorted
  std::vector<std::uint64_t> sizes_;
  std::uint64_t changed_bytes_ = 0;
};

}  // namespace ckpt::internal
