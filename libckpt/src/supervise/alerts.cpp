#include "supervise/alerts.hpp"

#include "base/names.hpp"
#include "supervise/trainer_status.hpp"

namespace ckpt::internal {
namespace {

constexpr double longest_seconds = 60;

}  // namespace

void Alerts::raise(const Alert& alert, std::int64_t attempt) {
  if (line_.empty()) return;
  const auto last = last_good_checkpoint(context_);
  waiting_.push_back({{"CKPT_EVENT", alert.event},
                      {"CKPT_DETAIL", alert.detail},
                      {"CKPT_DIR", context_.directory},
                      {"CKPT_CHECKPOINT", alert.checkpoint.value_or(last ? last->id : "")},
                      {attempt_variable, std::to_string(attempt)}});
  poll();
}

void Alerts::poll() {
  if (running_) {
    const auto status = processes_.take_status(running_->pid);
    if (!status && steady_seconds() < running_->deadline) return;
    if (!status) {
      kill(-running_->pid, SIGKILL);
      context_.log.warn("the --on-event command was killed, because it ran for more than {} s",
                        longest_seconds);
    } else if (status->code != 0) {
      context_.log.warn("the --on-event command exited with {}", status->code);
    }
    running_.reset();
  }
  for (; !running_ && !waiting_.empty(); waiting_.pop_front()) {
    try {
      running_ = {processes_.start_helper("/bin/sh", {"/bin/sh", "-c", line_}, waiting_.front()),
                  steady_seconds() + longest_seconds};
    } catch (const Error& error) {
      context_.log.warn("the --on-event command could not be started: {}", error.what());
    }
  }
}

void Alerts::finish() {
  for (poll(); running_; poll()) processes_.wait(running_->deadline - steady_seconds());
}

}  // namespace ckpt::internal
