#include "pipeline/checkpoint_files.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/manifest.hpp"
#include "formats/native/wire.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

std::string read_checked(FileSystem& fs, const Path& folder, const FileEntry& file) {
  auto content = read_file(fs, folder / file.name, limits::index_bytes);
  if (!content || checksum_of(bytes_of(*content)) != file.checksum) {
    fail(ErrorCode::damaged, "{} does not match its checksum", file.name);
  }
  return std::move(*content);
}

}  // namespace

void check_chunks_fill_files(const std::vector<TensorRecord>& tensors, const std::vector<FileEntry>& files,
                             const std::vector<TensorRecord>& stale) {
  std::vector<std::vector<std::pair<std::uint64_t, std::uint32_t>>> extents(files.size());
  const auto add = [&](const TensorRecord& tensor) {
    for (const Piece& piece : tensor.pieces) {
      for (const Chunk& chunk : piece.chunks) extents[piece.file].emplace_back(chunk.offset, chunk.size);
    }
  };
  std::ranges::for_each(tensors, add);
  std::ranges::for_each(stale, add);
  for (std::size_t file = 0; file < extents.size(); ++file) {
    std::ranges::sort(extents[file]);
    std::uint64_t end = file_header_bytes;
    bool adjacent = true;
    for (const auto& [offset, size] : extents[file]) adjacent &= offset == std::exchange(end, end + size);
    if (!adjacent || end != files[file].size)
      fail(ErrorCode::damaged, "the index does not account for the bytes of {}", files[file].name);
  }
}

std::vector<FileEntry> data_entries(const Manifest& manifest) {
  std::vector<FileEntry> data = manifest.files;
  std::erase_if(data, [](const FileEntry& it) { return it.checksum.has_value(); });
  return data;
}

Index read_index(FileSystem& fs, const Path& folder, const Manifest& manifest) {
  std::vector<FileRange> small_files;
  for (const FileEntry& file : manifest.files) {
    if (!file.checksum) continue;
    const std::string problem = size_problem(file, fs.status(folder / file.name));
    if (!problem.empty()) throw Error(ErrorCode::damaged, problem);
    small_files.push_back({folder / file.name, 0, file.size});
  }
  fs.expect_reads(small_files);
  Index index;
  for (const FileEntry& file : manifest.files) {
    if (!file.checksum) continue;
    const std::string content = read_checked(fs, folder, file);
    if (file.name == manifest.index) index = with_context(file.name, [&] { return parse_index(content); });
  }
  if (!std::ranges::equal(data_entries(manifest), index.files, {}, &FileEntry::name))
    fail(ErrorCode::damaged, "the manifest and the index list different files");
  return index;
}

CheckpointFiles open_files(FileSystem& fs, const Path& folder, const Manifest& manifest) {
  CheckpointFiles files{read_index(fs, folder, manifest),
                        std::make_unique<DataFiles>(fs, folder, data_entries(manifest))};
  check_chunks_fill_files(files.index.tensors, files.data->entries());
  return files;
}

}  // namespace ckpt::internal
