#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/foreign/byte_source.hpp"
#include "fs/file_system.hpp"

// Complete file operations, built from the single calls of FileSystem.
namespace ckpt::internal {

void write_all(WritableFile& file, ByteSpan bytes);

// Returns less than the buffer's size only at the end of the file.
std::size_t read_all(ReadableFile& file, std::uint64_t offset, std::span<std::byte> buffer);

Source open_source(FileSystem& fs, const Path& path);

// Returns nothing if the file does not exist. Throws ErrorCode::damaged if it is larger than `limit`.
std::optional<std::string> read_file(FileSystem& fs, const Path& path, std::uint64_t limit);

// Creates a file and syncs its content. Its name is durable only once its directory is synced.
void write_file(FileSystem& fs, const Path& path, std::string_view content);
void copy_file(FileSystem& source, const Path& from, FileSystem& fs, const Path& to);
inline void copy_file(FileSystem& fs, const Path& from, const Path& to) { copy_file(fs, from, fs, to); }

// Does nothing where the file system can't sync directories.
void sync_directory(FileSystem& fs, const Path& path);

// Says who gets what root creates: in a run, the owner of its directory; elsewhere, root.
enum class Owner : std::uint8_t { directory, caller };

// Creates the directory and any missing parents, and makes their names durable.
void create_directories(FileSystem& fs, const Path& path, Owner owner = Owner::caller);
// Fails if the parent is missing.
void create_directory_if_missing(FileSystem& fs, const Path& path, Owner owner);

void remove_file_if_there(FileSystem& fs, const Path& path);

// Removes a folder that only libckpt writes into, with all that is in it. It follows no link.
void remove_tree(FileSystem& fs, const Path& path);

// Returns no names if the directory does not exist.
std::vector<std::string> list_if_there(FileSystem& fs, const Path& path);

// Passes the file's bytes to `sink`, from `offset` on, until `size` of them are done or the file ends.
void stream_file(ReadableFile& file, std::uint64_t offset, std::uint64_t size, const Sink& sink);

// A file that appears complete or not at all. The constructor writes and syncs it under a temporary name, and
// the destructor deletes it unless it was published. It keeps the owner and mode of a file that it replaces.
class PendingFile {
 public:
  PendingFile(FileSystem& fs, Path path, std::string_view content, Owner owner = Owner::directory);
  PendingFile(FileSystem& fs, Path path, const std::function<void(const Sink&)>& fill,
              Owner owner = Owner::directory);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  // Renames the file to its final name, and makes that name durable.
  void publish();

 private:
  void discard() noexcept;

  FileSystem& fs_;
  Path path_;
  Path temporary_;
};

inline void replace_file(FileSystem& fs, const Path& path, std::string_view content) {
  PendingFile(fs, path, content).publish();
}

// Returns whether `name` is a temporary name of a PendingFile for `final_name`. Such a file is left behind
// when its process dies.
bool is_temporary_of(std::string_view name, std::string_view final_name);

// The result of take_lock(). It converts to true if the caller may go ahead.
struct Lock {
  std::unique_ptr<FileLock> held;
  bool unsupported = false;  // The file system has no locks, so the caller goes ahead without one.

  explicit operator bool() const { return held || unsupported; }
};

// Tries to take the lock until `timeout` has passed, and at least once.
Lock take_lock(FileSystem& fs, const Path& path, LockMode mode, bool create,
               std::chrono::milliseconds timeout = {});

// Returns 16 random hexadecimal digits.
std::string random_hex();

}  // namespace ckpt::internal
