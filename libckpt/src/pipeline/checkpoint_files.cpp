#include "pipeline/checkpoint_files.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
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

// The manifest has settled the version, so any other header is damage.
void check_data_header(ReadableFile& file, const std::string& name) {
  std::string header(file_header_bytes, '\0');
  read_all(file, 0, std::as_writable_bytes(std::span(header)));
  if (header != file_header(data_magic)) fail(ErrorCode::damaged, "{} has a damaged header", name);
}

// So every stored byte is under one checksum, and no chunk reaches outside its file.
void check_chunks_fill_files(const CheckpointFiles& files) {
  std::vector<std::vector<std::pair<std::uint64_t, std::uint32_t>>> extents(files.data.size());
  for (const TensorRecord& tensor : files.index.tensors) {
    for (const Piece& piece : tensor.pieces) {
      for (const Chunk& chunk : piece.chunks) extents[piece.file].emplace_back(chunk.offset, chunk.size);
    }
  }
  for (std::size_t file = 0; file < extents.size(); ++file) {
    std::ranges::sort(extents[file]);
    std::uint64_t end = file_header_bytes;
    bool adjacent = true;
    for (const auto& [offset, size] : extents[file]) adjacent &= offset == std::exchange(end, end + size);
    if (!adjacent || end != files.data[file]->size()) {
      fail(ErrorCode::damaged, "the index does not account for the bytes of {}", files.index.files[file]);
    }
  }
}

}  // namespace

std::string size_problem(const FileEntry& file, const std::optional<FileStatus>& status) {
  if (!status || status->type != FileType::regular) return fmt::format("{} is missing", file.name);
  if (status->size != file.size)
    return fmt::format("{} has {} bytes instead of {}", file.name, status->size, file.size);
  return {};
}

CheckpointFiles open_files(FileSystem& fs, const Path& folder, const Manifest& manifest) {
  CheckpointFiles files;
  std::vector<std::string> data_names;
  for (const FileEntry& file : manifest.files) {
    const std::string problem = size_problem(file, fs.status(folder / file.name));
    if (!problem.empty()) throw Error(ErrorCode::damaged, problem);
    if (!file.checksum) {
      data_names.push_back(file.name);
      continue;
    }
    const std::string content = read_checked(fs, folder, file);
    if (file.name == manifest.index)
      files.index = with_context(file.name, [&] { return parse_index(content); });
  }
  if (data_names != files.index.files)
    fail(ErrorCode::damaged, "the manifest and the index list different files");
  for (const std::string& name : data_names) {
    files.data.push_back(fs.open(folder / name));
    check_data_header(*files.data.back(), name);
  }
  check_chunks_fill_files(files);
  return files;
}

}  // namespace ckpt::internal
