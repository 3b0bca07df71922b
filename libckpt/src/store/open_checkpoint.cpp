#include "store/open_checkpoint.hpp"

#include <chrono>

#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "store/entry.hpp"

namespace ckpt::internal {
namespace {

constexpr std::chrono::seconds deletion_timeout{60};

Lock lock_for_reading(const Context& context, const Entry& entry) {
  if (entry.status == Status::incomplete)
    fail(ErrorCode::invalid_state, "it is incomplete: {}", entry.problem);
  if (entry.status == Status::unreadable) throw Error(entry.unreadable_code, entry.problem);
  if (!entry.manifest) throw Error(ErrorCode::damaged, entry.problem);
  const Path manifest = context.directory / entry.name / manifest_name;
  Lock lock = take_lock(*context.fs, manifest, LockMode::shared, false, deletion_timeout);
  if (!lock) fail(ErrorCode::busy, "another process is deleting it");
  return lock;
}

CheckpointFiles open_locked(const Context& context, const Entry& entry) {
  // The checkpoint may have been deleted, and its name even used again, before the lock was taken.
  const auto check_still_there = [&] {
    const auto now = load_entry(context, entry.name);
    if (now && now->status == Status::unreadable) throw Error(now->unreadable_code, now->problem);
    if (!now || !now->is_committed() || (now->manifest && now->manifest->identity != *entry.identity())) {
      fail(ErrorCode::not_found, "it has just been deleted");
    }
  };
  check_still_there();
  try {
    return open_files(*context.fs, context.directory / entry.name, entry.manifest.value_or(Manifest{}));
  } catch (const Error&) {
    check_still_there();  // On a file system without locks, a pruner may have deleted it meanwhile.
    throw;
  }
}

}  // namespace

OpenCheckpoint::OpenCheckpoint(const Catalog& catalog, const Item& item, std::size_t workers)
    : Contents(catalog.info(item)),
      files(*catalog.context().fs),
      manifest(item.entry.manifest.value_or(Manifest{})),
      lock(lock_for_reading(catalog.context(), item.entry)),
      reader(open_locked(catalog.context(), item.entry), workers) {}

void OpenCheckpoint::expect(const std::vector<SavedTensor>& tensors) {
  TensorReads reads;
  for (const SavedTensor& it : tensors)
    reads.emplace_back(it, TensorView{.dtype = it.dtype, .shape = it.shape});
  reader.expect(reads);
}

}  // namespace ckpt::internal
