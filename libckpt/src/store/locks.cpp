#include "store/locks.hpp"

#include <unistd.h>

#include <chrono>

#include "base/names.hpp"
#include "base/process_table.hpp"
#include "formats/fail.hpp"
#include "store/state.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds store_lock_timeout{60};

// Where locks are missing or do not reach the trainer, writer.json is the only evidence that it runs.
bool seems_to_run(const Context& context, const WriterRecord& writer) {
  if (writer.phase != WriterRecord::Phase::running || writer.host != context.host) return false;
  return process_exists(writer.pid);
}

// The only way to tell a second mount of the run's directory from a copy of it is to create a file in one and
// look for it in the other.
bool is_other_mount_of_run(const Context& context, const Path& directory) {
  const std::string probe = fmt::format("{}.{}.tmp", writer_name, random_hex());
  context.fs->create(context.directory / probe)->close();
  const bool shows = context.fs->status(directory / probe).has_value();
  remove_file_if_there(*context.fs, context.directory / probe);
  return shows;
}

// Each mount of one directory may have locks of its own, so a trainer may run although the lock is free here.
// A live pid does not show that, because it may have been used again, or writer.json may be a copy. The
// process must have this run's lock file open.
bool holds_lock_elsewhere(const Context& context, const WriterRecord& writer) {
  if (writer.pid == getpid() || !seems_to_run(context, writer)) return false;
  const Path process = fmt::format("/proc/{}", writer.pid);
  try {
    for (const std::string& descriptor : context.fs->list(process / "fd")) {
      const Path file = context.fs->read_link(process / "fd" / descriptor);
      if (file.filename().native().starts_with(writer_lock_name) &&
          is_other_mount_of_run(context, process / "root" / file.parent_path().relative_path()))
        return true;
    }
  } catch (const Error&) {
    // Ignored: the process is another user's, or has just ended. A restart must not be locked out by a guess.
  }
  return false;
}

}  // namespace

Lock lock_store(const Context& context) {
  Lock lock = take_lock(*context.fs, context.directory / store_lock_name, LockMode::exclusive, true,
                        store_lock_timeout);
  if (!lock) {
    fail(ErrorCode::busy,
         "another process has held {} for {} s; if it is suspended or hangs, end it and try again",
         (context.directory / store_lock_name).native(), store_lock_timeout.count());
  }
  return lock;
}

Lock lock_writer(const Context& context, bool create) {
  const Path path = context.directory / writer_lock_name;
  const bool has_file = create || context.fs->status(path);
  Lock lock = has_file ? take_lock(*context.fs, path, LockMode::exclusive, create) : Lock{};
  const auto writer = read_writer(context);
  const auto runs = lock.unsupported ? seems_to_run : holds_lock_elsewhere;
  if ((lock || !has_file) && !(writer && runs(context, *writer))) return lock;
  fail(ErrorCode::busy, "{} is in use by a trainer{}; stop it first", context.directory.native(),
       writer ? fmt::format(" (host {}, pid {})", writer->host.name, writer->pid) : "");
}

bool is_writer_gone(const Context& context) {
  const Path path = context.directory / writer_lock_name;
  if (!context.fs->status(path) || !take_lock(*context.fs, path, LockMode::exclusive, false).held)
    return false;
  // The lock alone proves nothing, because each mount of one directory may have locks of its own.
  const auto writer = read_writer(context);
  return writer && writer->host == context.host && !seems_to_run(context, *writer);
}

}  // namespace ckpt::internal
