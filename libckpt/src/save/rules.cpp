#include "save/rules.hpp"

#include <algorithm>
#include <cmath>

#include "formats/fail.hpp"

namespace ckpt::internal {

void check_counts(const Progress& at) {
  if (std::min({at.step, at.epoch, at.batch_index, at.samples, at.epoch_samples}) < 0)
    fail(ErrorCode::invalid_argument, "the progress at step {} has a negative count", at.step);
}

void check_order(const Progress& at, std::int64_t latest_step, const Path& directory,
                 std::string_view advice) {
  if (at.step >= latest_step) return;
  fail(ErrorCode::invalid_state, "step {} is below the latest checkpoint of {}, at step {}; {}", at.step,
       directory.native(), latest_step, advice);
}

Metadata classified(Metadata metadata, std::int64_t major_every, Timestamp now) {
  if (metadata.kind == Kind::minor && major_every > 0 && metadata.at.step % major_every == 0)
    metadata.kind = Kind::major;
  metadata.finite = std::isfinite(metadata.loss.value_or(0));
  if (metadata.timestamp == Timestamp{}) metadata.timestamp = now;
  return metadata;
}

}  // namespace ckpt::internal
