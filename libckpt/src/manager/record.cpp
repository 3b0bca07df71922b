#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"
#include "manager/run.hpp"
#include "ranks/patience.hpp"
#include "store/annotate.hpp"
#include "store/refs.hpp"

namespace ckpt::internal {
namespace {

// Rank 1 speaks for all the others: they record too, or none does.
constexpr const char* recording_key = "recording";

// How long rank 0 waits to see whether they do, and how long if they did last time.
constexpr double glance_seconds = 0.5;
constexpr double expectant_seconds = 60;

bool has_shards(const Map& state) {
  bool found = false;
  for_each_leaf(state, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* view = leaf.get_if<TensorView>();
    found |= view && view->whole_shape() != view->shape;
  });
  return found;
}

}  // namespace

bool Run::attach(const Progress& at, const Metrics& metrics, bool is_past) {
  const bool is_ours = is_past || (saved_ && saved_->step == at.step) || (held_ && held_->saved_alone);
  return saver_.with_writer([&](StoreWriter& writer) {
    const Item* item = live_at_step(writer.catalog(), at.step);
    if (!item || !item->is_sound() || !is_ours) return false;
    record_metrics(writer.catalog(), std::string(item->name()), metrics);
    writer.prune();
    return true;
  });
}

bool Run::do_others_record(const Meeting& meeting) {
  const bool did_before = team_->board().peek(recording_key) == Value(last_record_);
  Patience patience(did_before ? expectant_seconds : glance_seconds, seat_.ranks);
  while (team_->board().peek(recording_key) != Value(meeting.key)) {
    if (!patience.pause()) return false;
  }
  return true;
}

// The others may be in the next step already, so rank 0 must not wait for them. If they are about to start
// an epoch, all save then. Otherwise it saves what it has, which is enough for the best weights to be kept.
void Run::record_alone(const Metrics& metrics, bool durable) {
  HeldMetrics& held = held_ ? *held_ : held_.emplace();
  for (const auto& [name, value] : metrics) held.metrics[name] = value;
  if (starts_epochs_ && at_->batch_index == 0) return;
  Map state = tracked_.capture();
  if (has_shards(state)) return;
  SaveRequest request{describe_step(Kind::minor, "metrics recorded on rank 0"), durable};
  request.metadata.first_rank_only = true;
  send_to_saver([&] { return std::move(state); }, std::move(request));
  held.saved_alone = true;
}

void Run::drop_unsaved_metrics() {
  const auto held = std::exchange(held_, std::nullopt);
  if (!held || held->saved_alone) return;
  std::string detail = fmt::format("step {}, with no checkpoint:", at_->step);
  for (const auto& [name, value] : held->metrics) detail += fmt::format(" {}={}", name, value);
  note("recorded", detail);
  context_.log.warn("rank 0 can't save shards alone, so it has only logged {}; call record on every rank",
                    detail);
}

void Run::record(const Progress& at, const Metrics& metrics) {
  check_updates_announced(at);
  journal_.flush();  // since attaching metrics prunes
  const auto failure = wait_for_failure();
  const bool is_past = at_ && at.step < at_->step;
  if (!is_past) move_to(at);
  bool is_attached = !leads();
  const auto needs_save = [&] { return !(is_attached = attach(at, metrics, is_past)); };
  bool saves = false;
  if (is_past) {
    if (leads() && needs_save())
      fail(ErrorCode::not_found, "step {} has no checkpoint to record on, and training has moved on",
           at.step);
  } else if (!team_) {
    saves = needs_save();
  } else {
    const Meeting meeting = team_->meeting("record", at.step, fmt::format("to record on step {}", at.step));
    if (seat_.rank == 1) team_->board().post(recording_key, meeting.key);
    saves = team_->decide(meeting, [&] { return needs_save() && do_others_record(meeting); }).as<bool>();
    last_record_ = meeting.key;
    if (leads() && !saves && (!is_attached || held_)) {
      is_attached ? held_->metrics.insert(metrics.begin(), metrics.end()) : record_alone(metrics, !!failure);
    }
  }
  if (saves) {
    Metadata metadata = describe_step(Kind::minor, "metrics recorded");
    for (const auto& [name, value] : metrics) metadata.metrics[name] = value;
    write_snapshot(std::move(metadata), failure ? Until::durable : Until::copied);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ckpt::internal
