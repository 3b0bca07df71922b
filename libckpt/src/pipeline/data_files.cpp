#include "pipeline/data_files.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "formats/fail.hpp"
#include "formats/native/index.hpp"
#include "formats/native/wire.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t max_open_files = 64;

// The manifest has already given the format's version, so any other header means damage.
void check_header(ReadableFile& file, const std::string& name) {
  std::string header(file_header_bytes, '\0');
  read_all(file, 0, std::as_writable_bytes(std::span(header)));
  if (header != file_header(data_magic)) fail(ErrorCode::damaged, "{} has a damaged header", name);
}

}  // namespace

std::string size_problem(const FileEntry& file, const std::optional<FileStatus>& status) {
  if (!status || status->type != FileType::regular) return fmt::format("{} is missing", file.name);
  if (status->size != file.size)
    return fmt::format("{} has {} bytes instead of {}", file.name, status->size, file.size);
  return {};
}

DataFiles::DataFiles(FileSystem& fs, Path folder, std::vector<FileEntry> entries)
    : fs_(fs), folder_(std::move(folder)), entries_(std::move(entries)), files_(entries_.size()) {
  for (const FileEntry& entry : entries_) remote_.push_back(fs.is_remote(folder_ / entry.name));
  has_remote_ = std::ranges::count(remote_, true) > 0;
  if (entries_.size() > max_open_files) return;
  for (std::size_t number = 0; number < entries_.size(); ++number) open(number);
}

void DataFiles::check_all() {
  for (std::size_t number = 0; number < entries_.size(); ++number) {
    const auto file = open(number);
    if (is_remote(number)) check_header(*file, entries_[number].name);
  }
}

void DataFiles::expect(const std::vector<std::pair<std::size_t, const Chunk*>>& chunks) {
  std::vector<FileRange> ranges;
  for (const auto& [number, chunk] : chunks) {
    if (is_remote(number)) ranges.push_back({folder_ / entries_[number].name, chunk->offset, chunk->size});
  }
  fs_.expect_reads(ranges);
}

std::shared_ptr<ReadableFile> DataFiles::open(std::size_t number) {
  const std::scoped_lock guard(mutex_);
  if (files_[number]) return files_[number];
  const FileEntry& entry = entries_[number];
  const std::string problem = size_problem(entry, fs_.status(folder_ / entry.name));
  if (!problem.empty()) throw Error(ErrorCode::damaged, problem);
  const std::shared_ptr<ReadableFile> file = fs_.open(folder_ / entry.name);
  // A header is not worth a download of its own, because every chunk has a checksum.
  if (!is_remote(number)) check_header(*file, entry.name);
  if (opened_.size() == max_open_files) {
    files_[opened_.front()].reset();
    opened_.pop_front();
  }
  opened_.push_back(number);
  return files_[number] = file;
}

}  // namespace ckpt::internal
