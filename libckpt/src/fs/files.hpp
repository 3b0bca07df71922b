#pragma once

#include <chrono>

#include "formats/foreign/byte_source.hpp"
#include "fs/file_system.hpp"

// Whole operations, made of the seam's single calls.
namespace ckpt::internal {

void write_all(WritableFile& file, ByteSpan bytes);

// Returns less than the buffer's size only at the end of the file.
std::size_t read_all(ReadableFile& file, std::uint64_t offset, std::span<std::byte> buffer);

Source open_source(FileSystem& fs, const Path& path);

// Nothing if it is not there. A file over the limit is damaged.
std::optional<std::string> read_file(FileSystem& fs, const Path& path, std::uint64_t limit);

// A new file with durable content. Its name is durable only once its directory is synced.
void write_file(FileSystem& fs, const Path& path, std::string_view content);

// Does nothing where the file system can't sync directories.
void sync_directory(FileSystem& fs, const Path& path);

// With any missing parents, durably.
void create_directories(FileSystem& fs, const Path& path);

void remove_file_if_there(FileSystem& fs, const Path& path);

// A file that appears whole or not at all. It is written at once under a temporary name.
class PendingFile {
 public:
  PendingFile(FileSystem& fs, Path path, std::string_view content);
  PendingFile(FileSystem& fs, Path path, const std::function<void(const Sink&)>& fill);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  // Durably gives it its name.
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

// Whether `name` is what a PendingFile for `final_name` leaves behind when its process dies.
bool is_temporary_of(std::string_view name, std::string_view final_name);

struct Lock {
  std::unique_ptr<FileLock> held;
  bool unsupported = false;  // the file system has no locks, so holding nothing is the best there is

  explicit operator bool() const { return held || unsupported; }
};

Lock take_lock(FileSystem& fs, const Path& path, LockMode mode, bool create,
               std::chrono::milliseconds timeout = {});

std::string random_hex();  // 16 digits

}  // namespace ckpt::internal
