#include "tuner/set_aside.hpp"

#include "manager/restore.hpp"
#include "pipeline/snapshot_writer.hpp"
#include "store/names.hpp"

namespace ckpt::internal {

SetAside::SetAside(const Context& context, Tracked& tracked, std::size_t workers)
    : context_(context), tracked_(tracked) {
  const Path file = context.directory / set_aside_name();
  removal_ = std::shared_ptr<void>(nullptr, [&context, file](void*) {
    try {
      remove_file_if_there(*context.fs, file);
    } catch (const Error& error) {
      context.log.write(LogLevel::warning, error.what());
    }
  });
  Snapshot snapshot(tracked.capture(), {}, {.is_given = true});
  const Written written = SnapshotWriter(workers).write(snapshot, *context.fs, file, true);
  Index index =
      parse_index(encode_index({file.filename()}, written.tensors, snapshot.trees), Coverage::share);
  auto data = std::make_unique<DataFiles>(*context.fs, context.directory, written.files);
  reader_.emplace(CheckpointFiles{std::move(index), std::move(data)}, workers);
}

void SetAside::put_back() {
  bool changed = false;
  restore(tracked_, *reader_, {}, context_.log, changed);
}

}  // namespace ckpt::internal
