#include "store/locks.hpp"

#include <cerrno>
#include <chrono>
#include <csignal>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "store/state.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds store_lock_timeout{60};

// Where locks are missing or do not reach the trainer, writer.json is the only evidence that it runs.
bool seems_to_run(const Context& context, const WriterRecord& writer) {
  if (writer.phase != WriterRecord::Phase::running || writer.host != context.host) return false;
  return writer.pid > 0 && (kill(static_cast<pid_t>(writer.pid), 0) == 0 || errno == EPERM);
}

}  // namespace

Lock lock_store(const Context& context) {
  Lock lock = take_lock(*context.fs, context.directory / store_lock_name, LockMode::exclusive, true,
                        store_lock_timeout);
  if (!lock) {
    fail(ErrorCode::busy, "another process has held {} for {} s; is it suspended?",
         (context.directory / store_lock_name).native(), store_lock_timeout.count());
  }
  return lock;
}

Lock lock_writer(const Context& context, bool create) {
  const Path path = context.directory / writer_lock_name;
  if (!create && !context.fs->status(path)) return {};
  Lock lock = take_lock(*context.fs, path, LockMode::exclusive, create);
  if (lock.held) return lock;
  const auto writer = read_writer(context);
  if (lock.unsupported && !(writer && seems_to_run(context, *writer))) return lock;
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
