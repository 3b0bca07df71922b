#include "fs/files.hpp"

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view temporary_suffix = ".tmp";
constexpr std::size_t random_digits = 16;

bool is_unsupported(const SystemError& error) {
  return error.number() == ENOSYS || error.number() == EOPNOTSUPP || error.number() == EINVAL;
}

template <typename Call>
std::size_t retry_if_interrupted(Call call) {
  while (true) {
    try {
      return call();
    } catch (const SystemError& error) {
      if (error.number() != EINTR) throw;
    }
  }
}

class FileSource final : public ByteSource {
 public:
  explicit FileSource(std::unique_ptr<ReadableFile> file) : file_(std::move(file)) {}
  std::uint64_t size() const override { return file_->size(); }

 private:
  void read_within(std::uint64_t offset, std::span<std::byte> buffer) override {
    if (read_all(*file_, offset, buffer) < buffer.size())
      fail(ErrorCode::damaged, "it was truncated while it was read");
  }

  std::unique_ptr<ReadableFile> file_;
};

}  // namespace

Source open_source(FileSystem& fs, const Path& path) { return std::make_shared<FileSource>(fs.open(path)); }

void write_all(WritableFile& file, ByteSpan bytes) {
  while (!bytes.empty()) {
    const std::size_t written = retry_if_interrupted([&] { return file.write_some(bytes); });
    if (written == 0)
      fail(ErrorCode::io, "the file system accepted no bytes of a write, and reported no error");
    bytes = bytes.subspan(written);
  }
}

std::size_t read_all(ReadableFile& file, std::uint64_t offset, std::span<std::byte> buffer) {
  std::size_t done = 0;
  while (done < buffer.size()) {
    const std::size_t count =
        retry_if_interrupted([&] { return file.read_some(offset + done, buffer.subspan(done)); });
    if (count == 0) break;
    done += count;
  }
  return done;
}

std::optional<std::string> read_file(FileSystem& fs, const Path& path, std::uint64_t limit) {
  std::unique_ptr<ReadableFile> file;
  try {
    file = fs.open(path);
  } catch (const SystemError& error) {
    if (error.number() == ENOENT || error.number() == ENOTDIR) return std::nullopt;
    throw;
  }
  if (file->size() > limit) {
    fail(ErrorCode::damaged, "{} has {} bytes; the limit is {}", path.filename().native(), file->size(),
         limit);
  }
  std::string content(file->size(), '\0');
  content.resize(read_all(*file, 0, std::as_writable_bytes(std::span(content))));
  return content;
}

void write_file(FileSystem& fs, const Path& path, std::string_view content) {
  const auto file = fs.create(path);
  write_all(*file, bytes_of(content));
  file->sync();
  file->close();
}

void copy_file(FileSystem& source, const Path& from, FileSystem& fs, const Path& to) {
  const auto original = source.open(from);
  const auto file = fs.create(to);
  stream_file(*original, 0, original->size(), [&](ByteSpan bytes) { write_all(*file, bytes); });
  file->sync();
  file->close();
}

void sync_directory(FileSystem& fs, const Path& path) {
  try {
    fs.sync_directory(path);
  } catch (const SystemError& error) {
    if (!is_unsupported(error)) throw;
  }
}

void create_directories(FileSystem& fs, const Path& path, Owner owner) {
  if (const auto status = fs.status(path)) {
    if (status->type != FileType::directory)
      fail(ErrorCode::invalid_argument, "{} is not a directory", path.native());
    return;
  }
  create_directories(fs, path.parent_path(), owner);
  create_directory_if_missing(fs, path, owner);
}

void create_directory_if_missing(FileSystem& fs, const Path& path, Owner owner) {
  try {
    if (owner == Owner::caller) {
      fs.create_directory_as_caller(path);
    } else {
      fs.create_directory(path);
    }
  } catch (const SystemError& error) {
    // Runs that start together may race to create the same parent.
    if (error.number() != EEXIST) throw;
  }
  sync_directory(fs, path.parent_path());
}

void remove_file_if_there(FileSystem& fs, const Path& path) {
  try {
    fs.remove_file(path);
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
  }
}

void remove_tree(FileSystem& fs, const Path& path) {
  const auto status = fs.status(path);
  if (!status) return;
  if (status->type != FileType::directory || status->is_symlink) return remove_file_if_there(fs, path);
  for (const std::string& name : list_if_there(fs, path)) remove_tree(fs, path / name);
  try {
    fs.remove_directory(path);
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
  }
}

std::vector<std::string> list_if_there(FileSystem& fs, const Path& path) {
  try {
    return fs.list(path);
  } catch (const SystemError& error) {
    if (error.number() != ENOENT) throw;
    return {};
  }
}

void stream_file(ReadableFile& file, std::uint64_t offset, std::uint64_t size, const Sink& sink) {
  std::vector<std::byte> buffer(std::min(size, std::uint64_t{1} << 20));
  while (size > 0) {
    const std::size_t count = read_all(file, offset, std::span(buffer).first(std::min(size, buffer.size())));
    if (count == 0) return;
    sink({buffer.data(), count});
    offset += count;
    size -= count;
  }
}

PendingFile::PendingFile(FileSystem& fs, Path path, std::string_view content, Owner owner)
    : PendingFile(fs, std::move(path), [&](const Sink& sink) { sink(bytes_of(content)); }, owner) {}

PendingFile::PendingFile(FileSystem& fs, Path path, const std::function<void(const Sink&)>& fill, Owner owner)
    : fs_(fs),
      path_(std::move(path)),
      temporary_(fmt::format("{}.{}{}", path_.native(), random_hex(), temporary_suffix)) {
  try {
    const auto file = owner == Owner::caller ? fs_.create_as_caller(temporary_) : fs_.create(temporary_);
    file->copy_access_from(path_);
    std::uint64_t size = 0, handed_over = 0;
    fill([&](ByteSpan bytes) {
      write_all(*file, bytes);
      size += bytes.size();
      if (size - handed_over < std::uint64_t{8} << 20) return;
      file->start_writeback(handed_over, size - handed_over);
      handed_over = size;
    });
    file->sync();
    file->close();
  } catch (...) {
    discard();
    throw;
  }
}

PendingFile::~PendingFile() { discard(); }

void PendingFile::discard() noexcept {
  try {
    if (!temporary_.empty()) fs_.remove_file(temporary_);
  } catch (const std::exception&) {
    // Ignored: the next writer deletes the temporary file.
  }
}

void PendingFile::publish() {
  try {
    fs_.rename(temporary_, path_);
  } catch (const SystemError& error) {
    if (is_unsupported(error)) {
      fail(ErrorCode::unsupported, "{}; a store needs a file system that can rename files", error.what());
    }
    // NFS repeats a rename whose reply was lost, and then reports that the source is gone although the rename
    // succeeded.
    if (error.number() != ENOENT || fs_.status(temporary_) || !fs_.status(path_)) throw;
  }
  temporary_.clear();
  sync_directory(fs_, path_.parent_path());
}

bool is_temporary_of(std::string_view name, std::string_view final_name) {
  return name.size() == final_name.size() + 1 + random_digits + temporary_suffix.size() &&
         name.starts_with(final_name) && name.ends_with(temporary_suffix);
}

Lock take_lock(FileSystem& fs, const Path& path, LockMode mode, bool create,
               std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (true) {
    try {
      if (auto held = fs.try_lock(path, mode, create)) return {std::move(held)};
    } catch (const SystemError& error) {
      if (!is_unsupported(error) && error.number() != ENOLCK) throw;
      return {nullptr, true};
    }
    if (std::chrono::steady_clock::now() >= deadline) return {};
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

std::string random_hex() {
  std::random_device source;
  return to_hex(std::uniform_int_distribution<std::uint64_t>()(source));
}

}  // namespace ckpt::internal
