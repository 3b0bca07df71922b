#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <vector>

namespace ckpt::internal {

// Notes signals while it lives. Its handler only counts, and calls the handler that was there before.
// Several may live at once, and each sees every signal.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<int>& signals);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // A signal that has come since the last call.
  std::optional<int> take();

 private:
  std::map<int, unsigned> seen_;
};

// For a loader's worker. A scheduler signals every process of a job, and a worker that died of it would
// end the trainer before its snapshot. From now on these signals count only if the trainer sends them.
void leave_signals_to(pid_t trainer, const std::vector<int>& signals);

}  // namespace ckpt::internal
