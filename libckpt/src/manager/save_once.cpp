#include "manager/save_once.hpp"

#include <algorithm>
#include <cmath>

#include "formats/fail.hpp"
#include "manager/options.hpp"
#include "manager/saver.hpp"

namespace ckpt::internal {

CheckpointInfo save_once(const std::filesystem::path& directory, const Options& options, const Map& state,
                         Metadata metadata) {
  const Progress& at = metadata.at;
  if (std::min({at.step, at.epoch, at.batch_index}) < 0)
    fail(ErrorCode::invalid_argument, "the progress at step {} has a negative count", at.step);
  Options checked = validated(options);
  const Context context{normalized(directory), Log(checked.log)};
  // A trainer that stops naming a setting removes it. One call changes only the settings that it names.
  if (const auto stored = read_state(context); stored && stored->trainer_policy)
    checked.retention = overridden(from_settings(*stored->trainer_policy), options.retention);
  Saver saver(context, checked);
  saver.with_writer([&](StoreWriter& writer) {
    const Item* latest = writer.catalog().latest();
    if (!latest) return;
    if (at.step < latest->entry.step) {
      fail(ErrorCode::invalid_state,
           "step {} is below the latest checkpoint of {}, at step {}; roll back first", at.step,
           context.directory.native(), latest->entry.step);
    }
    writer.continue_from(*latest);
  });
  if (saver.major_every() > 0 && at.step % saver.major_every() == 0) metadata.kind = Kind::major;
  if (metadata.timestamp == Timestamp{}) metadata.timestamp = context.now();
  metadata.finite = std::isfinite(metadata.loss.value_or(0));
  saver.save(state, checked.config, {.metadata = metadata, .durable = true});
  return saver.with_writer([&](StoreWriter& writer) {
    writer.mark_finished();
    const Item* saved = writer.catalog().latest();
    if (!saved)
      fail(ErrorCode::io, "step {} was saved in {}, and can't be seen there", at.step, directory.native());
    return writer.catalog().info(*saved);
  });
}

}  // namespace ckpt::internal
