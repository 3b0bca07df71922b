#include "tuner/state_backup.hpp"

#include "base/names.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "state/restore.hpp"

namespace ckpt::internal {

StateBackup::StateBackup(const Context& context, Tracked& tracked, std::size_t workers)
    : context_(context), tracked_(tracked), file_(context.directory / tuning_backup_name()) {
  try {
    Snapshot snapshot(tracked.capture(), {}, {.prepartitioned = true});
    const Written written = SnapshotWriter(workers).write(snapshot, *context.fs, file_, true);
    Index index =
        parse_index(encode_index({file_.filename()}, written.tensors, snapshot.trees), Coverage::partial);
    auto data = std::make_unique<DataFiles>(*context.fs, context.directory, written.files);
    reader_.emplace(CheckpointFiles{std::move(index), std::move(data)}, workers);
  } catch (...) {
    remove_file();
    throw;
  }
}

void StateBackup::remove_file() noexcept {
  reader_.reset();  // NFS would keep a file that is deleted while it is open.
  try {
    remove_file_if_there(*context_.fs, file_);
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, error.what());
  }
}

void StateBackup::restore() {
  bool changed = false;
  internal::restore(tracked_, *reader_, {.is_backup = true}, context_.log, changed);
}

}  // namespace ckpt::internal
