#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "formats/foreign/byte_source.hpp"
#include "mirror/address.hpp"

namespace ckpt::internal {

struct RemoteFile {
  std::uint64_t size = 0;
  Timestamp modified{};
};

// Files by their names below the mirror's top, such as "step-00000100/manifest.json".
using Listing = std::map<std::string, RemoteFile>;

// Trying again will not help: the credentials are wrong, or the bucket or rclone is missing.
class SetupError : public Error {
 public:
  using Error::Error;
};

// The few operations that every kind of storage has. There is no rename, lock or conditional write. Each call
// throws an Error if the storage can't be reached, and never takes that for a missing file. A call that
// returns is no proof that a file is there: only list() shows that.
class Remote {
 public:
  virtual ~Remote() = default;

  // Lists the files at the top and in its folders, or those in one folder.
  virtual Listing list(const std::string& folder) = 0;

  // These two copy files that have the same names below `local` as in the mirror, in any order. put()
  // replaces files that are there, and get() passes over those that are missing.
  virtual void put(const Path& local, const std::vector<std::string>& names) = 0;
  virtual void get(const std::vector<std::string>& names, const Path& local) = 0;

  // Gives fewer bytes if the file is shorter or missing. Several threads may call it at once.
  virtual void read(const std::string& name, std::uint64_t offset, std::uint64_t size, const Sink& sink) = 0;

  // Copies on the server. With `may_link`, the two files may share their blocks.
  virtual void copy(const std::string& from, const std::string& to, bool may_link) = 0;

  virtual void remove(const std::vector<std::string>& names) = 0;

  // Frees the parts of an upload of this file that was cut short. They are billed, but no listing shows them.
  virtual void abort_upload(const std::string& /*name*/) {}

  // Called often during every call, with the bytes that a put() or get() has moved so far. It may throw to
  // end the call.
  Tick tick = [](std::uint64_t /*bytes*/) { check_interrupt(); };

 protected:
  // Several threads may read at once, and a tick need not be thread-safe.
  void tick_in_turn(std::uint64_t bytes) const {
    const std::scoped_lock guard(tick_mutex_);
    tick(bytes);
  }

 private:
  mutable std::mutex tick_mutex_;
};

// The directory is created when the first file is put, but its parent never is: that may be an absent mount.
std::shared_ptr<Remote> directory_remote(FileSystem& fs, Path directory);

// Takes this process's environment as it is now. Throws SetupError if rclone is not installed.
std::shared_ptr<Remote> rclone_remote(Address address);

}  // namespace ckpt::internal
