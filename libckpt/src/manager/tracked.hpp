#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/manager.hpp"

namespace ckpt::internal {

inline constexpr std::string_view rng_name = "rng";

// What a trainer tracks, in the order in which it was named.
struct Tracked {
  struct Part {
    std::string name;
    std::shared_ptr<Stateful> state;
    Scope scope;
  };

  void add(std::string name, std::shared_ptr<Stateful> state, Scope scope);

  // Also brings `devices` up to date.
  Map capture();

  void find_devices();

  // Returns what undoes a failed forward and backward pass.
  std::function<void()> mark() const;

  // Returns what gives the path of a steady tensor that has changed since.
  std::function<std::optional<std::string>()> watch() const;

  // The first line of the error; nothing if it is of another kind.
  std::optional<std::string> out_of_memory_cause(const std::exception& error) const;

  std::vector<Part> parts{};
  std::shared_ptr<Runtime> runtime{};
  Devices devices{};  // of the tracked tensors, in the order of first use
};

}  // namespace ckpt::internal
