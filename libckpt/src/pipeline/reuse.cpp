#include "pipeline/reuse.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/clock.hpp"
#include "ckpt/error.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/layout.hpp"
#include "fs/files.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/tensor_reader.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t max_linked_files = 14;

// Reading a shared file back takes longer than all the rest of a save, so it is repeated only this often.
constexpr int links_between_checks = 16;
constexpr double seconds_between_checks = 3600;

template <typename Visit>
void for_each_piece(const Written& written, const Visit& visit) {
  for (const auto* tensors : {&written.tensors, &written.stale}) {
    for (const TensorRecord& tensor : *tensors) {
      for (const Piece& piece : tensor.pieces) visit(tensor.dtype, piece);
    }
  }
}

// This checks the new link and not its source, because a pruner may delete the source at any time. It takes
// one thread, because the save's buffers leave no room for more.
void check_linked_file(FileSystem& fs, const Path& path, std::uint64_t size,
                       std::vector<TensorRecord> tensors) {
  const std::vector<FileEntry> files{{path.filename(), size}};
  for (TensorRecord& tensor : tensors) tensor.pieces[0].file = 0;
  check_chunks_fill_files(tensors, files);
  auto data = std::make_unique<DataFiles>(fs, path.parent_path(), files);
  const auto file = data->open(0);
  file->sync();
  file->evict();
  TensorReader reader({{{files[0].name}, std::move(tensors), Map{}, {}}, std::move(data)}, 1);
  reader.check_stored();
  file->evict();
}

// Returns the file's last check, counting one more link, or nothing if it is due for another.
std::optional<FileCheck> recent_check(const EarlierSave& earlier, std::size_t file,
                                      const FileStatus& status) {
  const auto found = earlier.written.checks.find(file);
  if (earlier.is_copied || found == earlier.written.checks.end()) return std::nullopt;
  FileCheck check = found->second;
  const bool is_due = ++check.links_since >= links_between_checks ||
                      steady_seconds() - check.seconds >= seconds_between_checks;
  const bool was_written_to =
      status.modified != check.modified || status.size != earlier.written.files[file].size;
  return is_due || was_written_to ? std::nullopt : std::optional(check);
}

}  // namespace

Reuse::Reuse(const Written& earlier, const std::vector<TensorRecord>& tensors)
    : sources_(tensors.size()), sizes_(tensors.size()) {
  std::multimap<std::pair<Hash128, DType>, const Piece*> unused;
  for_each_piece(earlier, [&](DType dtype, const Piece& piece) {
    unused.emplace(std::pair(piece.hash, dtype), &piece);
  });
  for (std::size_t id = 0; id < tensors.size(); ++id) {
    if (tensors[id].pieces.empty()) continue;
    const Piece& piece = tensors[id].pieces[0];
    for (const Piece& it : tensors[id].pieces) sizes_[id] += byte_size(tensors[id].dtype, it.shape);
    const auto found = unused.find({piece.hash, tensors[id].dtype});
    if (found == unused.end() || element_count(found->second->shape) != element_count(piece.shape)) {
      changed_bytes_ += sizes_[id];
      continue;
    }
    used_.push_back(sources_[id] = found->second);
    unused.erase(found);
  }
  std::ranges::sort(used_);
}

bool Reuse::is_worth_sharing(std::uint64_t bytes) const {
  return bytes >= std::max(min_shared_bytes, changed_bytes_ / 20);
}

bool Reuse::is_worth_a_file() const {
  std::uint64_t bytes = 0;
  for (std::size_t id = 0; id < sources_.size(); ++id) bytes += sources_[id] ? sizes_[id] : 0;
  return is_worth_sharing(bytes);
}

std::vector<TensorRecord> Reuse::tensors_in(const Written& earlier, std::size_t file,
                                            bool only_unused) const {
  std::vector<TensorRecord> tensors;
  for_each_piece(earlier, [&](DType dtype, const Piece& piece) {
    if (piece.file != file || (only_unused && std::ranges::binary_search(used_, &piece))) return;
    tensors.push_back({dtype, piece.shape, {piece}});
    std::ranges::fill(tensors.back().pieces[0].offset, 0);
  });
  return tensors;
}

void Reuse::link_files(FileSystem& fs, EarlierSave& earlier, const std::function<Path()>& next_path,
                       Written& now) {
  const std::vector<FileEntry>& files = earlier.written.files;
  std::vector<std::uint64_t> all(files.size()), wanted(files.size());
  for_each_piece(earlier.written,
                 [&](DType dtype, const Piece& piece) { all[piece.file] += byte_size(dtype, piece.shape); });
  for (std::size_t id = 0; id < sources_.size(); ++id) {
    if (sources_[id]) wanted[sources_[id]->file] += sizes_[id];
  }
  for (std::size_t file = 0; file < files.size() && now.files.size() <= max_linked_files; ++file) {
    if (!is_worth_sharing(wanted[file]) || wanted[file] < all[file] - all[file] / 10) continue;
    std::vector<TensorRecord> stale = tensors_in(earlier.written, file, true);
    if (now.tensors.size() + now.stale.size() + stale.size() > limits::tensors) continue;
    const Path source = earlier.folder / files[file].name, path = next_path();
    try {
      if (const auto status = fs.status(source); !status || status->is_symlink) continue;
      earlier.is_copied ? copy_file(fs, source, path) : fs.link(source, path);
      const FileStatus linked = fs.status(path).value_or(FileStatus{});
      const std::optional<FileCheck> check = recent_check(earlier, file, linked);
      if (!check) check_linked_file(fs, path, files[file].size, tensors_in(earlier.written, file, false));
      now.checks[now.files.size()] = check.value_or(FileCheck{steady_seconds(), linked.modified});
    } catch (const Error& error) {
      earlier.is_damaged |= error.code() == ErrorCode::damaged;
      remove_file_if_there(fs, path);
      continue;
    }
    for (std::size_t id = 0; id < sources_.size(); ++id) {
      if (!sources_[id] || sources_[id]->file != file) continue;
      now.tensors[id].pieces[0].chunks = std::exchange(sources_[id], nullptr)->chunks;
      now.tensors[id].pieces[0].file = now.files.size();
    }
    for (TensorRecord& tensor : stale) {
      now.stale.emplace_back(std::move(tensor)).pieces[0].file = now.files.size();
    }
    now.files.push_back({path.filename(), files[file].size});
  }
}

}  // namespace ckpt::internal
