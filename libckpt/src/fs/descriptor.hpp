#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "fs/file_system.hpp"

namespace ckpt::internal {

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

  // False, with errno set, on failure. The descriptor is gone either way.
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_ = -1;
};

std::unique_ptr<FileLock> try_flock(const Path& path, LockMode mode, bool create);

}  // namespace ckpt::internal
