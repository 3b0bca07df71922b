#include "trainer/checkpointer.hpp"

#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

bool has_shards(const Map& state) {
  bool found = false;
  for_each_leaf(state, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* view = leaf.get_if<TensorView>();
    found |= view && view->whole_shape() != view->shape;
  });
  return found;
}

void send_to_saver(const Checkpointer& parts, const std::function<Map()>& capture, SaveRequest request) {
  parts.journal.flush();  // A spike must be on record before this save prunes.
  const auto timer = parts.journal.time_saving();
  request.spare_bytes = parts.guard.memory().spare_host_bytes();
  request.low_memory = request.spare_bytes == 0;
  request.suspect = parts.guard.suspect();
  parts.saver.save(capture, std::move(request));
}

}  // namespace

Metadata Checkpointer::describe(Kind kind, std::string reason) const {
  const StepInfo& info = position.completed_info();
  Metrics metrics = recorder.held_metrics();
  metrics.insert(info.metrics.begin(), info.metrics.end());
  return {.at = *position.at(),
          .loss = info.loss,
          .metrics = std::move(metrics),
          .timestamp = context.now(),
          .kind = kind,
          .reason = std::move(reason),
          .micro_batch_size = batch_sizer.size(),
          .full_micro_batch_size = batch_sizer.requested(),
          .alarm = guard.memory().is_raised()};
}

std::exception_ptr Checkpointer::wait_for_failure() const {
  const auto timer = journal.time_saving();
  try {
    saver.wait();
    return nullptr;
  } catch (...) {
    position.note_save_failed();
    return std::current_exception();
  }
}

void Checkpointer::wait() const {
  if (const auto failure = wait_for_failure()) std::rethrow_exception(failure);
}

// Throwing an earlier failure may end the program, so this step goes to disk first.
void Checkpointer::save(Metadata metadata, Until until) const {
  const auto failure = wait_for_failure();
  write(std::move(metadata), failure ? Until::durable : until);
  if (failure) std::rethrow_exception(failure);
}

// An earlier failure has been logged. Throwing it here would keep the advice to stop from the trainer.
void Checkpointer::save_urgently(Metadata metadata) const {
  wait_for_failure();
  write(std::move(metadata), Until::durable);
}

void Checkpointer::write(Metadata metadata, Until until) const {
  const bool is_scheduled = metadata.kind != Kind::emergency;
  SaveRequest request{.metadata = std::move(metadata), .durable = until == Until::durable};
  if (until == Until::buffers_copied) request.watch = [&state = tracked] { return state.watch(); };
  const auto capture = [this] {
    Map state = tracked.capture();
    guard.watch_devices();
    return state;
  };
  send_to_saver(*this, capture, std::move(request));
  position.note_saved(true);
  recorder.forget_held();
  if (is_scheduled) schedule.note_save(seconds());
}

void Checkpointer::write_on_leader(Until until) const {
  Map state = tracked.capture();
  if (has_shards(state)) return;
  SaveRequest request{.metadata = describe(Kind::minor, "metrics recorded on rank 0"),
                      .durable = until == Until::durable};
  request.metadata.first_rank_only = true;
  send_to_saver(*this, [&] { return std::move(state); }, std::move(request));
  position.note_saved(false);
  recorder.note_saved_by_leader();
}

void Checkpointer::before_update() const {
  if (!saver.is_copying()) return;
  const auto timer = journal.time_saving();
  saver.finish_copy();
}

void Checkpointer::check_copy_has_ended(const Progress& at) const {
  if (saver.is_copying() && at.step > position.latest_step())
    saver.finish_copy("the next step did not call before_update()");
}

}  // namespace ckpt::internal
