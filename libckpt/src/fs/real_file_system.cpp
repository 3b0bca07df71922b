#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <boost/filesystem/directory.hpp>
#include <boost/filesystem/operations.hpp>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "formats/fail.hpp"
#include "fs/descriptor.hpp"
#include "fs/direct_reader.hpp"
#include "fs/file_system.hpp"
#include "fs/ownership.hpp"

namespace ckpt::internal {
namespace {

constexpr std::int64_t last_second = 253'402'300'799;  // The end of the year 9999.
constexpr long fuse_magic = 0x65735546;                // Kernel headers before 5.16 have no name for it.

// The kernel's ENOTSUPP is not meant to reach programs and has no name in libc, but Cray's DVS returns it.
int usual_errno(int number) { return number == 524 ? EOPNOTSUPP : number; }

ErrorCode code_for(int number) {
  if (number == ENOSPC || number == EDQUOT) return ErrorCode::no_space;
  return number == ENOENT ? ErrorCode::not_found : ErrorCode::io;
}

void check(bool succeeded, std::string_view action, const Path& path) {
  if (!succeeded) throw SystemError(errno, action, path);
}

void check(const boost::system::error_code& error, std::string_view action, const Path& path) {
  if (error) throw SystemError(error.value(), action, path);
}

class RealWritableFile final : public WritableFile {
 public:
  explicit RealWritableFile(const Path& path)
      : path_(path), file_(path, O_WRONLY | O_CREAT | O_EXCL, "create") {}

  std::size_t write_some(ByteSpan bytes) override {
    ssize_t written = ::write(file_.number(), bytes.data(), bytes.size());
    // Direct I/O fails for a file's last bytes, which are not whole pages, and for some memory, such as a
    // driver's. The write is then repeated through the page cache.
    if (written < 0 && (errno == EINVAL || errno == EFAULT) && is_direct_ && set_direct(false))
      written = ::write(file_.number(), bytes.data(), bytes.size());
    check(written >= 0, "write", path_);
    return static_cast<std::size_t>(written);
  }

  bool bypass_cache() override { return is_on_local_disk(file_) && set_direct(true); }

  void start_writeback(std::uint64_t offset, std::uint64_t size) override {
    write_range(offset, size, SYNC_FILE_RANGE_WRITE);
  }

  void evict(std::uint64_t offset, std::uint64_t size) override {
    write_range(offset, size,
                SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    ::posix_fadvise(file_.number(), static_cast<off_t>(offset), static_cast<off_t>(size),
                    POSIX_FADV_DONTNEED);
  }

  void give_to_owner() { give_to_directory_owner(file_, path_); }
  void copy_access_from(const Path& model) override { copy_access(model, file_); }

  void sync() override { check(::fsync(file_.number()) == 0, "sync", path_); }
  void close() override { check(file_.close(), "close", path_); }

 private:
  bool set_direct(bool direct) {
    if (::fcntl(file_.number(), F_SETFL, direct ? O_DIRECT : 0) != 0) return false;
    is_direct_ = direct;
    return true;
  }

  // A write error that is reported here is not reported again by fsync, so it must not be dropped.
  void write_range(std::uint64_t offset, std::uint64_t size, unsigned flags) {
    if (::sync_file_range(file_.number(), static_cast<off_t>(offset), static_cast<off_t>(size), flags) == 0)
      return;
    check(errno == ENOSYS || errno == EINVAL || errno == ESPIPE || usual_errno(errno) == EOPNOTSUPP, "write",
          path_);
  }

  Path path_;
  Descriptor file_;
  bool is_direct_ = false;
};

class RealReadableFile final : public ReadableFile {
 public:
  // O_NONBLOCK keeps the open from hanging if the path is a named pipe.
  explicit RealReadableFile(const Path& path) : path_(path), file_(path, O_RDONLY | O_NONBLOCK, "open") {
    struct stat status{};
    check(::fstat(file_.number(), &status) == 0, "examine", path);
    if (!S_ISREG(status.st_mode)) throw SystemError(S_ISDIR(status.st_mode) ? EISDIR : EINVAL, "read", path);
    size_ = static_cast<std::uint64_t>(status.st_size);
  }

  std::uint64_t size() const override { return size_; }

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) override {
    const ssize_t count = ::pread(file_.number(), buffer.data(), buffer.size(), static_cast<off_t>(offset));
    check(count >= 0, "read", path_);
    return static_cast<std::size_t>(count);
  }

  void sync() override {
    check(::fsync(file_.number()) == 0 || errno == EINVAL || errno == EROFS, "sync", path_);
  }

  void prefetch(std::uint64_t offset, std::uint64_t size) override {
    ::posix_fadvise(file_.number(), static_cast<off_t>(offset), static_cast<off_t>(size),
                    POSIX_FADV_WILLNEED);
  }

  void evict() override { ::posix_fadvise(file_.number(), 0, 0, POSIX_FADV_DONTNEED); }

  bool can_bypass_cache() override {
    std::call_once(has_tried_direct_, [this] { direct_ = DirectReader::open(file_, size_); });
    return direct_ != nullptr;
  }
  bool is_cached(std::uint64_t offset) override { return direct_->is_cached(offset); }
  std::size_t read_past_cache(std::uint64_t offset, std::span<std::byte> buffer) override {
    return direct_->read(offset, buffer);
  }

 private:
  Path path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
  std::once_flag has_tried_direct_;
  std::unique_ptr<DirectReader> direct_;
};

class RealFileSystem final : public FileSystem {
 public:
  std::unique_ptr<WritableFile> create(const Path& path) override {
    auto file = std::make_unique<RealWritableFile>(path);
    file->give_to_owner();
    return file;
  }

  std::unique_ptr<WritableFile> create_as_caller(const Path& path) override {
    return std::make_unique<RealWritableFile>(path);
  }

  std::unique_ptr<ReadableFile> open(const Path& path) override {
    return std::make_unique<RealReadableFile>(path);
  }

  std::uint64_t append_lines(const Path& path, std::string_view text) override {
    return append_under_flock(path, text);
  }

  void rename(const Path& from, const Path& to) override {
    check(std::rename(from.c_str(), to.c_str()) == 0, "rename", from);
  }

  void link(const Path& from, const Path& to) override {
    boost::system::error_code error;
    boost::filesystem::create_hard_link(from.native(), to.native(), error);
    check(error, "link to", from);
  }

  void symlink(const Path& target, const Path& path) override {
    check(::symlink(target.c_str(), path.c_str()) == 0, "make the symbolic link", path);
  }

  // Boost's remove() deletes both files and directories, but each of these two must refuse the other kind.
  void remove_file(const Path& path) override { check(::unlink(path.c_str()) == 0, "delete", path); }
  void remove_directory(const Path& path) override { check(::rmdir(path.c_str()) == 0, "delete", path); }

  void create_directory(const Path& path) override {
    create_directory_as_caller(path);
    try {
      give_to_directory_owner(Descriptor(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, "open"), path);
    } catch (const SystemError&) {
      // Ignored: the directory was created, and stays the caller's.
    }
  }

  void create_directory_as_caller(const Path& path) override {
    boost::system::error_code error;
    const bool created = boost::filesystem::create_directory(path.native(), error);
    check(error, "create", path);
    if (!created) throw SystemError(EEXIST, "create", path);
  }

  void sync_directory(const Path& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY, "open");
    check(::fsync(directory.number()) == 0, "sync", path);
  }

  std::vector<std::string> list(const Path& path) override {
    std::vector<std::string> names;
    boost::system::error_code error;
    for (boost::filesystem::directory_iterator entry(path.native(), error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename().native());
    }
    check(error, "list", path);
    return names;
  }

  // This takes one system call where Boost needs three, which matters when listing thousands of checkpoints.
  std::optional<FileStatus> status(const Path& path) override {
    struct stat status{};
    if (::lstat(path.c_str(), &status) != 0) {
      check(errno == ENOENT || errno == ENOTDIR, "examine", path);
      return std::nullopt;
    }
    const bool is_symlink = S_ISLNK(status.st_mode);
    if (is_symlink && ::stat(path.c_str(), &status) != 0) return FileStatus{FileType::other, 0, 1, true};
    FileType type = S_ISREG(status.st_mode) ? FileType::regular : FileType::other;
    if (S_ISDIR(status.st_mode)) type = FileType::directory;
    return FileStatus{
        type,
        static_cast<std::uint64_t>(status.st_size),
        status.st_nlink,
        is_symlink,
        Timestamp(std::chrono::seconds(std::clamp<std::int64_t>(status.st_mtim.tv_sec, 0, last_second)) +
                  std::chrono::microseconds(status.st_mtim.tv_nsec / 1000)),
        status.st_ino,
        status.st_dev,
        (status.st_mode & (S_IXUSR | S_IXGRP | S_IXOTH)) != 0};
  }

  std::uint64_t free_bytes(const Path& path) override {
    boost::system::error_code error;
    const auto space = boost::filesystem::space(path.native(), error);
    check(error, "find the free space of", path);
    return space.available;
  }

  Path read_link(const Path& path) override {
    std::error_code ignored;
    return std::filesystem::read_symlink(path, ignored);
  }

  Path resolve(const Path& path) override {
    std::error_code ignored;
    return std::filesystem::weakly_canonical(path, ignored);
  }

  std::unique_ptr<FileLock> try_lock(const Path& path, LockMode mode, bool create) override {
    return try_flock(path, mode, create);
  }

  bool is_on_fuse(const Path& path) override {
    struct statfs system{};
    return ::statfs(path.c_str(), &system) == 0 && system.f_type == fuse_magic;
  }
};

}  // namespace

SystemError::SystemError(int number, std::string_view action, const Path& path)
    : Error(code_for(number), fmt::format("can't {} {}: {}", action, path.native(),
                                          std::generic_category().message(usual_errno(number)))),
      number_(usual_errno(number)) {}

FileSystem& real_file_system() {
  // This is never freed, because a static Manager may outlive other statics.
  static FileSystem* const real = new RealFileSystem;
  return *real;
}

}  // namespace ckpt::internal
