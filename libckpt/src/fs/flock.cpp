#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "fs/descriptor.hpp"
#include "fs/ownership.hpp"

namespace ckpt::internal {
namespace {

// A forked child inherits its parent's locks, so a data loader's worker would keep a dead trainer's store
// locked. Each child therefore closes the descriptors that hold locks.
struct HeldLocks {
  std::mutex mutex;
  std::set<Descriptor*> descriptors;
};

HeldLocks& held_locks() {
  static HeldLocks* const held = [] {
    const auto close_in_child = [] {
      for (Descriptor* descriptor : held_locks().descriptors) descriptor->close();
      held_locks().mutex.unlock();
    };
    pthread_atfork([] { held_locks().mutex.lock(); }, [] { held_locks().mutex.unlock(); }, close_in_child);
    // This is never freed, because a static Manager may outlive other statics.
    return new HeldLocks;
  }();
  return *held;
}

class Flock final : public FileLock {
 public:
  Flock(const Path& path, int flags) {
    const std::scoped_lock guard(held_locks().mutex);
    held_locks().descriptors.insert(&descriptor_.emplace(path, flags | O_NONBLOCK, "open"));
  }

  ~Flock() override {
    const std::scoped_lock guard(held_locks().mutex);
    // Closing is not enough to unlock: posix_spawn runs no fork handlers, so its child keeps a copy of the
    // descriptor until it calls exec.
    ::flock(descriptor_->number(), LOCK_UN);
    held_locks().descriptors.erase(&*descriptor_);
    descriptor_.reset();
  }

  // Returns 0 on success, or else the error number.
  int take(LockMode mode) {
    const int operation = (mode == LockMode::shared ? LOCK_SH : LOCK_EX) | LOCK_NB;
    return ::flock(descriptor_->number(), operation) == 0 ? 0 : errno;
  }

 private:
  std::optional<Descriptor> descriptor_;
};

}  // namespace

std::unique_ptr<FileLock> try_flock(const Path& path, LockMode mode, bool create) {
  // A lock file is empty, and whoever can't read it can't use the run.
  if (create) create_if_missing(path, S_IRUSR | S_IRGRP | S_IROTH);
  // O_CREAT gets past a cached answer that the file does not exist.
  auto lock = std::make_unique<Flock>(path, O_RDONLY | (create ? O_CREAT | O_NOFOLLOW : 0));
  int error = lock->take(mode);
  if (error == EBADF) {  // NFS needs a writable descriptor for an exclusive lock.
    lock = std::make_unique<Flock>(path, O_RDWR);
    error = lock->take(mode);
  }
  if (error == EWOULDBLOCK) return nullptr;
  if (error != 0) throw SystemError(error, "lock", path);
  return lock;
}

}  // namespace ckpt::internal
