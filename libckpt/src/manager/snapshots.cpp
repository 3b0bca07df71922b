#include <cmath>

#include "manager/run.hpp"

namespace ckpt::internal {

Metadata Run::describe_step(Kind kind, std::string reason) {
  complete(info_);
  const Progress at = at_.value_or(Progress{});
  if (kind == Kind::minor && major_every() > 0 && at.step % major_every() == 0) kind = Kind::major;
  Metrics metrics = held_ ? held_->metrics : Metrics{};
  metrics.insert(info_.metrics.begin(), info_.metrics.end());
  return {.at = at,
          .loss = info_.loss,
          .metrics = std::move(metrics),
          .timestamp = context_.now(),
          .kind = kind,
          .reason = std::move(reason),
          .micro_batch_size = micro_batch_size_,
          .full_micro_batch_size = options_.micro_batch_size,
          .finite = std::isfinite(info_.loss.value_or(0)),
          .alarm = memory_.is_raised()};
}

std::exception_ptr Run::wait_for_failure() {
  const auto timer = journal_.time_saving();
  try {
    saver_.wait();
    return nullptr;
  } catch (...) {
    saved_.reset();
    return std::current_exception();
  }
}

void Run::wait() {
  if (const auto failure = wait_for_failure()) std::rethrow_exception(failure);
}

void Run::send_to_saver(const std::function<Map()>& capture, SaveRequest request) {
  journal_.flush();  // so that a spike is on record before this save prunes
  const auto timer = journal_.time_saving();
  request.spare_bytes = memory_.spare_host_bytes();
  request.frugal = request.spare_bytes == 0;
  if (monitor_) request.suspect = [monitor = &*monitor_] { return monitor->suspect(); };
  saver_.save(capture, options_.config, request);
  latest_step_ = request.metadata.at.step;
}

void Run::write_snapshot(Metadata metadata, Until until) {
  const Progress at = metadata.at;
  const bool is_scheduled = metadata.kind != Kind::emergency;
  SaveRequest request{std::move(metadata), until == Until::durable};
  if (until == Until::buffers_copied) request.watch = [this] { return tracked_.watch(); };
  if (team_) {
    request.team = &*team_;
    request.meeting = team_->meeting("save", at.step, fmt::format("to save step {}", at.step));
  }
  const auto capture = [this] {
    Map state = tracked_.capture();
    watch_devices();
    return state;
  };
  send_to_saver(capture, std::move(request));
  saved_ = at;
  held_.reset();
  if (is_scheduled) schedule_.note_save(machine_.seconds());
}

// Throwing an earlier failure may well end the program, so this step goes to disk first.
void Run::take_snapshot(Metadata metadata, Until until) {
  const auto failure = wait_for_failure();
  write_snapshot(std::move(metadata), failure ? Until::durable : until);
  if (failure) std::rethrow_exception(failure);
}

// Here an earlier failure, which was logged, must not keep the advice from the trainer.
void Run::take_urgent_snapshot(Metadata metadata) {
  wait_for_failure();
  write_snapshot(std::move(metadata), Until::durable);
}

void Run::before_update() {
  if (!saver_.is_copying()) return;
  const auto timer = journal_.time_saving();
  saver_.finish_copy();
}

void Run::check_updates_announced(const Progress& at) {
  if (saver_.is_copying() && at.step > latest_step_)
    saver_.finish_copy("the next step did not call before_update()");
}

}  // namespace ckpt::internal
