#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "fs/file_system.hpp"

namespace ckpt::internal {

// Owns an open file descriptor, which programs that this process starts do not inherit. If the file can't be
// opened, the constructor throws a SystemError that names `action`.
class Descriptor {
 public:
  Descriptor(const Path& path, int flags, std::string_view action) {
    do {
      number_ = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
    } while (number_ < 0 && errno == EINTR);
    if (number_ < 0) throw SystemError(errno, action, path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int number() const { return number_; }

  // Returns false and sets errno on failure. The descriptor is closed either way.
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_ = -1;
};

// Implements FileSystem::try_lock() with flock(2).
std::unique_ptr<FileLock> try_flock(const Path& path, LockMode mode, bool create);

// Implements FileSystem::append_lines().
std::uint64_t append_under_flock(const Path& path, std::string_view text);

}  // namespace ckpt::internal
