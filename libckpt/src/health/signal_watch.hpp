#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <vector>

namespace ckpt::internal {

// Records signals for as long as it exists. Its handler only counts them, and calls the handler that was
// installed before. Several watches may exist at once, and each sees every signal.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<int>& signals);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Returns a signal that has arrived since the last call, if there is one.
  std::optional<int> take();

 private:
  std::map<int, unsigned> seen_;
};

// Makes a data loader's worker ignore these signals unless the trainer sends them. A job scheduler signals
// every process of a job, and a worker that died of the signal would end the trainer before its snapshot.
void leave_signals_to(pid_t trainer, const std::vector<int>& signals);

}  // namespace ckpt::internal
