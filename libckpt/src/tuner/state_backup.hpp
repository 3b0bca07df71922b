#pragma once

#include <optional>

#include "base/context.hpp"
#include "pipeline/tensor_reader.hpp"
#include "state/tracked.hpp"

namespace ckpt::internal {

// Keeps this rank's tracked state in a file for as long as this object lives. A copy in memory would take up
// the room that the tuner is measuring.
class StateBackup {
 public:
  StateBackup(const Context& context, Tracked& tracked, std::size_t workers);
  StateBackup(const StateBackup&) = delete;
  StateBackup& operator=(const StateBackup&) = delete;
  ~StateBackup() { remove_file(); }

  void restore();

 private:
  void remove_file() noexcept;

  const Context& context_;
  Tracked& tracked_;
  Path file_;
  std::optional<TensorReader> reader_;
};

}  // namespace ckpt::internal
