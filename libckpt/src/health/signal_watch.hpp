#pragma once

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

}  // namespace ckpt::internal
