#include "supervise/order_save.hpp"

#include <algorithm>
#include <chrono>

#include "base/process_table.hpp"
#include "base/scope_exit.hpp"
#include "formats/fail.hpp"
#include "health/signal_watch.hpp"
#include "store/heartbeat.hpp"
#include "store/locks.hpp"
#include "store/state.hpp"
#include "supervise/trainer_status.hpp"

namespace ckpt::internal {
namespace {

constexpr double poll_seconds = 0.1;
constexpr double seconds_before_note = 10;
constexpr double seconds_to_end = 30;

// A trainer on another host is taken for dead after this long without a heartbeat. One that has been seen
// alive, or is saving, gets longer, because a busy or caching file system may hold its heartbeats up.
constexpr double first_silence_seconds = 5 * usual_heartbeat_seconds;
constexpr double later_silence_seconds = 90;

// Whether the last trainer is known to have ended. One that was killed on another host shows that only by
// its silence. Containers on one host may share its name and not its process ids, but they share its locks.
bool has_trainer_ended(const Context& context) {
  const auto writer = read_writer(context);
  if (!writer) return !read_heartbeat(context);
  if (writer->phase != WriterRecord::Phase::running) return true;
  if (writer->host != context.host || process_exists(writer->pid)) return false;
  const Lock lock = lock_store(context);
  return is_writer_gone(context);
}

[[noreturn]] void fail_no_trainer(const Context& context, const std::string& why) {
  const auto last = last_good_checkpoint(context);
  fail(ErrorCode::not_found, "{}; {}", why,
       last ? "the last good checkpoint is " + last->id : "there is no good checkpoint");
}

}  // namespace

std::string order_save(const Context& context, bool major, bool stop) {
  const std::string no_trainer = fmt::format("no trainer is running in {}", context.directory.native());
  std::optional<Heartbeat> last;
  for (const double end = steady_seconds() + usual_heartbeat_seconds; !last;
       sleep_seconds(last ? 0 : poll_seconds)) {
    if (has_trainer_ended(context)) fail_no_trainer(context, no_trainer);
    last = read_heartbeat(context);
    if (!last && steady_seconds() > end)
      fail_no_trainer(
          context,
          no_trainer +
              ", or the trainer can't be asked to save, because it has no Manager or uses libckpt 0.1.0");
  }

  // An order that is left behind would still stop the trainer, so Ctrl-C removes it.
  SignalWatch signals({SIGINT, SIGTERM, SIGHUP}, SignalWatch::Unanswered::raised_again);
  const SaveOrder order{random_hex(), last->token, major, stop};
  const ScopeExit take_back([&] { clear_order(context, order.name); });
  // Both times are by the file system's clock, so the hosts' clocks need not agree.
  const Timestamp ordered = write_order(context, order);
  const double age =
      std::chrono::duration<double>(ordered - heartbeat_time(context).value_or(ordered)).count();
  const double started = steady_seconds();
  double heard = started - std::max(age, 0.0);
  double silence = last->is_busy ? later_silence_seconds : first_silence_seconds;
  for (bool has_noted = false; !signals.take(); sleep_seconds(poll_seconds)) {
    // The answer is looked for last, because the trainer may give it and end at any moment.
    const bool is_there = std::ranges::count(read_orders(context), order.name, &SaveOrder::name) > 0;
    const bool has_ended = has_trainer_ended(context);
    const std::optional<Heartbeat> now = read_heartbeat(context);
    if (const auto answer = read_answer(context, order.name)) {
      if (answer->id.empty()) fail(ErrorCode::io, "the trainer could not save: {}", answer->error);
      return answer->id;
    }
    if (has_ended || (now && now->token != order.token))
      fail_no_trainer(context, "the trainer has ended before its next step");
    if (!is_there)
      fail_no_trainer(context, "the trainer has ended before its next step, or could not answer");
    if (now && now->beat != last->beat) {
      last = now;
      heard = steady_seconds();
      silence = later_silence_seconds;
    }
    if (steady_seconds() - heard > silence) {
      fail_no_trainer(context,
                      fmt::format("{}: the last one (host {}, pid {}) has given no sign of life for {:.0f} s",
                                  no_trainer, last->host.name, last->pid, steady_seconds() - heard));
    }
    if (steady_seconds() - started > seconds_before_note && !std::exchange(has_noted, true)) {
      context.log.info("waiting for the trainer (host {}, pid {}), which is at step {}", last->host.name,
                       last->pid, last->step);
    }
  }
  fail(ErrorCode::invalid_state,
       "interrupted; the request is cancelled, but the trainer still saves if it has already seen it");
}

bool wait_for_trainer_to_end(const Context& context) {
  const auto first = read_writer(context);
  for (const double end = steady_seconds() + seconds_to_end; steady_seconds() < end;
       sleep_seconds(poll_seconds)) {
    const auto now = read_writer(context);
    if (has_trainer_ended(context) || (first && now && now->token != first->token)) return true;
  }
  return false;
}

}  // namespace ckpt::internal
