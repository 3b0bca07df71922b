#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/manager.hpp"
#include "pipeline/late_copy.hpp"

namespace ckpt::internal {

inline constexpr std::string_view rng_name = "rng";

// The parts of a trainer's state, in the order in which they were tracked, and the devices that hold them.
// Invariant: every part has its own valid name, and none is added after a restore, which it would have
// missed.
class Tracked {
 public:
  struct Part {
    std::string name;
    std::shared_ptr<Stateful> state;
    Scope scope;
  };

  // Without a runtime here, the first part that has one supplies it.
  explicit Tracked(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  void add(std::string name, std::shared_ptr<Stateful> state, Scope scope);
  void set_restored(bool is_restored) { is_restored_ = is_restored; }

  const std::vector<Part>& parts() const { return parts_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }

  // The devices are in the order of first use. capture() and find_devices() bring the list up to date.
  const Devices& devices() const { return devices_; }
  Map capture();
  void find_devices();

  // Estimates how many bytes a save would copy on one of `ranks` ranks. A user's own Stateful is left out,
  // because its capture() may be called only for a save.
  std::uint64_t bytes_to_stage(int ranks) const;

  // Returns a function that undoes a failed forward and backward pass.
  std::function<void()> mark() const;

  // Watches the steady tensors for changes after this call.
  ChangeWatch watch() const;

  // Returns one line of an out-of-memory error, which may be nested in `error`, and nothing for any other
  // error.
  std::optional<std::string> out_of_memory_cause(const std::exception& error) const;

 private:
  std::vector<Part> parts_;
  std::shared_ptr<Runtime> runtime_;
  Devices devices_;
  bool is_restored_ = false;
};

}  // namespace ckpt::internal
