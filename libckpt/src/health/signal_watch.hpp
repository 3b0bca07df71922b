#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace ckpt::internal {

// Records signals for as long as it exists. Its handler only counts them, and calls the handler that was
// installed before. Several watches may exist at once, and each sees every signal that has not led to a stop,
// also one that an older watch caught before this one began.
class SignalWatch {
 public:
  // What becomes of a signal that would have ended the process, if no watch has called note_stop().
  enum class Unanswered : std::uint8_t {
    dropped,
    raised_again,  // It gets its default action when the last watch of the process ends.
  };

  explicit SignalWatch(const std::vector<int>& signals, Unanswered unanswered = Unanswered::dropped);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Returns a signal that has arrived since the last call, if there is one.
  std::optional<int> take();

  // The program has been told to stop. That also answers later signals, since a launcher may send several.
  void note_stop();
  // Returns a signal that is going to be raised again, unless note_stop() is called first.
  std::optional<int> unanswered() const;

 private:
  std::map<int, unsigned> seen_;
  pid_t pid_;
};

// Makes a data loader's worker ignore these signals unless the trainer sends them. A job scheduler signals
// every process of a job, and a worker that died of the signal would end the trainer before its snapshot.
void leave_signals_to(pid_t trainer, const std::vector<int>& signals);

}  // namespace ckpt::internal
