#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/error.hpp"
#include "ckpt/metadata.hpp"
#include "formats/native/hash.hpp"

// All local I/O goes through these interfaces, so that tests can replace it. Each call makes about one system
// call, and throws SystemError if that fails.
namespace ckpt::internal {

using Path = std::filesystem::path;

// Reports a failed system call. number() is its errno, with the kernel's own ENOTSUPP given as EOPNOTSUPP.
class SystemError : public Error {
 public:
  SystemError(int number, std::string_view action, const Path& path);
  int number() const { return number_; }

 private:
  int number_;
};

enum class FileType : std::uint8_t { regular, directory, other };

// Describes a directory entry. For a symbolic link, the fields other than `is_symlink` describe its target.
struct FileStatus {
  FileType type = FileType::regular;
  std::uint64_t size = 0;
  std::uint64_t links = 1;
  bool is_symlink = false;
  Timestamp modified{};  // Our own checkpoints are dated by their manifests, not by this.
  std::uint64_t inode = 0;
  std::uint64_t device = 0;
  bool is_executable = false;  // by anyone at all
};

// A new file that is written from front to back. If it is destroyed without close(), no error is reported.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual std::size_t write_some(ByteSpan bytes) = 0;

  // Asks that writes of whole, aligned pages skip the page cache. Returns false, and changes nothing, on file
  // systems where that is not known to be faster.
  virtual bool bypass_cache() { return false; }

  // Starts writing the range to disk, so that the disk works while the caller encodes more data. It does not
  // make the range durable.
  virtual void start_writeback(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}

  // Waits until the range is written and drops it from the page cache, which counts against a cgroup's limit.
  virtual void evict(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}

  // Takes on the owner, group and mode of the file `model`, as far as it exists and this process is allowed
  // to.
  virtual void copy_access_from(const Path& /*model*/) {}

  virtual void sync() = 0;
  virtual void close() = 0;
};

inline constexpr std::size_t direct_alignment = 4096;

// An open regular file. Several threads may read it at once.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  virtual std::uint64_t size() const = 0;
  // Returns 0 at the end of the file.
  virtual std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) = 0;
  // Makes durable what was written to the file through another descriptor.
  virtual void sync() {}
  virtual void prefetch(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}
  // Drops the file from the page cache, so that the next reads come from the disk.
  virtual void evict() {}

  // is_cached() and read_past_cache() may be called only if can_bypass_cache() returns true. A read past the
  // cache needs an offset, an address and a size that are multiples of `direct_alignment`. It returns 0
  // instead of throwing, and an ordinary read then tells whether the file is at fault.
  virtual bool can_bypass_cache() { return false; }
  virtual bool is_cached(std::uint64_t /*offset*/) { return false; }
  virtual std::size_t read_past_cache(std::uint64_t /*offset*/, std::span<std::byte> /*buffer*/) { return 0; }
};

// A lock that is held until this object is destroyed or its process ends. A forked child does not hold it.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

struct FileRange {
  Path path;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

enum class LockMode : std::uint8_t { shared, exclusive };

// The operations on files and directories that the core uses. What root creates goes to the owner of the
// directory that holds it, so that root's commands never lock a user out of a run.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<WritableFile> create(const Path& path) = 0;  // Throws EEXIST if it exists.
  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;    // Accepts only regular files.
  // Appends `text` without syncing it, and returns the file's new size. If the file's last line was left
  // incomplete, a newline is added first. It waits briefly for the file's exclusive lock, so the holder of
  // that lock can replace the file without losing lines.
  virtual std::uint64_t append_lines(const Path& path, std::string_view text) = 0;
  // Replaces `to` if it exists. A store renames only files, never directories.
  virtual void rename(const Path& from, const Path& to) = 0;
  // Makes a hard link. Throws EEXIST if `to` exists.
  virtual void link(const Path& from, const Path& to) = 0;
  // Makes a symbolic link at `path`. Only other tools' folders have those.
  virtual void symlink(const Path& /*target*/, const Path& path) {
    throw SystemError(EOPNOTSUPP, "make the symbolic link", path);
  }
  virtual void remove_file(const Path& path) = 0;

  virtual void create_directory(const Path& path) = 0;  // Throws EEXIST if it exists.
  virtual void remove_directory(const Path& path) = 0;  // The directory must be empty.
  virtual void sync_directory(const Path& path) = 0;
  virtual std::vector<std::string> list(const Path& path) = 0;

  // These two are for paths outside a run. What they create stays the caller's, even if that is root.
  virtual std::unique_ptr<WritableFile> create_as_caller(const Path& path) { return create(path); }
  virtual void create_directory_as_caller(const Path& path) { create_directory(path); }

  // Returns nothing if the path does not exist.
  virtual std::optional<FileStatus> status(const Path& path) = 0;
  virtual std::uint64_t free_bytes(const Path& path) = 0;

  // These two return an empty path instead of throwing. resolve() follows symbolic links as far as the path
  // exists.
  virtual Path read_link(const Path& path) = 0;
  virtual Path resolve(const Path& path) = 0;

  // Does not wait for the lock. Returns null if someone else holds it.
  virtual std::unique_ptr<FileLock> try_lock(const Path& path, LockMode mode, bool create) = 0;

  // Whether the path is on a FUSE mount, which may answer from a cache even when asked to create a file.
  virtual bool is_on_fuse(const Path& /*path*/) { return false; }

  // Where every read is a download, a reader first names all the ranges that it will read, in that order.
  virtual bool is_remote(const Path& /*file*/) { return false; }
  virtual void expect_reads(const std::vector<FileRange>& /*ranges*/) {}
};

FileSystem& real_file_system();

}  // namespace ckpt::internal
