#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/error.hpp"
#include "ckpt/metadata.hpp"
#include "formats/native/hash.hpp"

// The one seam for all I/O. Each call is about one system call, and throws SystemError.
namespace ckpt::internal {

using Path = std::filesystem::path;

class SystemError : public Error {
 public:
  SystemError(int number, std::string_view action, const Path& path);
  int number() const { return number_; }

 private:
  int number_;
};

enum class FileType : std::uint8_t { regular, directory, other };

// Of the target, if `is_symlink`.
struct FileStatus {
  FileType type = FileType::regular;
  std::uint64_t size = 0;
  std::uint64_t links = 1;
  bool is_symlink = false;
  Timestamp modified{};  // only other tools' checkpoints go by it
  std::uint64_t inode = 0;
  std::uint64_t device = 0;
};

// Written front to back. Destroying it without close() reports nothing.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual std::size_t write_some(ByteSpan bytes) = 0;

  // Asks that writes of whole, aligned pages skip the page cache. False where that is not known to pay.
  virtual bool bypass_cache() { return false; }

  // Lets the disk work while we encode. Promises nothing.
  virtual void start_writeback(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}

  // Waits for the disk and frees the page cache, which a cgroup would otherwise be charged for.
  virtual void evict(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}

  virtual void sync() = 0;
  virtual void close() = 0;
};

// Safe for many threads.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  virtual std::uint64_t size() const = 0;
  virtual std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) = 0;  // 0 at the end
  virtual void sync() {}  // what someone else wrote
  virtual void prefetch(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}
  virtual void evict() {}  // so that the next reads come from the disk
};

// Held until it is destroyed or its process ends. A forked child does not hold it.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

enum class LockMode : std::uint8_t { shared, exclusive };

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual std::unique_ptr<WritableFile> create(const Path& path) = 0;  // EEXIST if it is there
  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;    // regular files only
  // Not durable. Ends a torn last line first, and returns the file's size.
  virtual std::uint64_t append_lines(const Path& path, std::string_view text) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;  // replaces `to`; a store renames only files
  virtual void link(const Path& from, const Path& to) = 0;    // a hard link; EEXIST if `to` is there
  virtual void remove_file(const Path& path) = 0;

  virtual void create_directory(const Path& path) = 0;  // EEXIST if it is there
  virtual void remove_directory(const Path& path) = 0;  // only if empty
  virtual void sync_directory(const Path& path) = 0;
  virtual std::vector<std::string> list(const Path& path) = 0;

  virtual std::optional<FileStatus> status(const Path& path) = 0;  // nothing if it is not there
  virtual std::uint64_t free_bytes(const Path& path) = 0;

  // These two return an empty path instead of throwing. resolve() follows symbolic links as far as the path
  // exists.
  virtual Path read_link(const Path& path) = 0;
  virtual Path resolve(const Path& path) = 0;

  // Does not wait: null if someone else has it.
  virtual std::unique_ptr<FileLock> try_lock(const Path& path, LockMode mode, bool create) = 0;
};

FileSystem& real_file_system();

}  // namespace ckpt::internal
