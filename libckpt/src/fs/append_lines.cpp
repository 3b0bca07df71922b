#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <thread>
#include <tuple>
#include <utility>

#include "fs/descriptor.hpp"
#include "fs/ownership.hpp"

namespace ckpt::internal {
namespace {

// After this time the lines are appended without the lock, so that a suspended process stops nobody.
constexpr std::chrono::seconds append_lock_timeout{2};

// An incomplete last line that stays as it is for this long is taken to be torn.
constexpr std::chrono::milliseconds torn_line_wait{100};

constexpr int most_reopenings = 3;

// A file of lines that is open for appending, and is locked if it can be.
class LineFile {
 public:
  explicit LineFile(const Path& path)
      : path_(path), file_(path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK, "open") {
    const auto deadline = std::chrono::steady_clock::now() + append_lock_timeout;
    while (true) {
      is_locked_ = ::flock(file_.number(), LOCK_EX | LOCK_NB) == 0;
      if (is_locked_ || errno != EWOULDBLOCK || std::chrono::steady_clock::now() >= deadline) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  LineFile(const LineFile&) = delete;
  LineFile& operator=(const LineFile&) = delete;
  ~LineFile() { unlock(); }

  bool has_been_replaced() const {
    struct stat opened{}, named{};
    return ::fstat(file_.number(), &opened) == 0 && ::lstat(path_.c_str(), &named) == 0 &&
           opened.st_ino != named.st_ino;
  }

  // Appends the text, closes the file, and returns its size.
  std::uint64_t append(std::string_view text) {
    write((ends_in_torn_line() ? "\n" : "") + std::string(text));
    const off_t end = size();
    unlock();
    if (!file_.close()) throw SystemError(errno, "close", path_);
    return static_cast<std::uint64_t>(end);
  }

 private:
  // Closing is not enough to unlock, because a child that was forked meanwhile has a copy of the descriptor.
  void unlock() {
    if (std::exchange(is_locked_, false)) ::flock(file_.number(), LOCK_UN);
  }

  off_t size() const { return std::max<off_t>(::lseek(file_.number(), 0, SEEK_END), 0); }

  // Another process's write shows page by page. Without the lock, only waiting tells it from a torn line.
  bool ends_in_torn_line() const {
    for (off_t end = size(); end > 0;) {
      char last = '\n';
      std::ignore = ::pread(file_.number(), &last, 1, end - 1);
      if (last == '\n') return false;
      if (is_locked_) return true;
      std::this_thread::sleep_for(torn_line_wait);
      const off_t before = std::exchange(end, size());
      if (end == before) return true;
    }
    return false;
  }

  void write(std::string_view lines) {
    for (std::size_t done = 0; done < lines.size();) {
      const ssize_t count = ::write(file_.number(), lines.data() + done, lines.size() - done);
      if (count > 0) {
        done += static_cast<std::size_t>(count);
      } else if (const int error = count < 0 ? errno : EIO; error != EINTR) {
        take_back(done - (lines.substr(0, done).rfind('\n') + 1));
        throw SystemError(error, "write", path_);
      }
    }
  }

  // Removes the part of a line that a failed write has left, unless someone has appended to it since.
  void take_back(std::size_t bytes) {
    const off_t written_to = ::lseek(file_.number(), 0, SEEK_CUR);
    if (bytes > 0 && written_to == size())
      std::ignore = ::ftruncate(file_.number(), written_to - static_cast<off_t>(bytes));
  }

  Path path_;
  Descriptor file_;
  bool is_locked_ = false;
};

}  // namespace

std::uint64_t append_under_flock(const Path& path, std::string_view text) {
  for (int reopenings = 0;; ++reopenings) {
    create_if_missing(path);
    LineFile file(path);
    // The reopenings are counted, because inode numbers are not stable on every file system.
    if (reopenings == most_reopenings || !file.has_been_replaced()) return file.append(text);
  }
}

}  // namespace ckpt::internal
