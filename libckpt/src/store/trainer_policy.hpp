#pragma once

#include <functional>
#include <optional>
#include <string>

#include "retention/settings.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

// The retention policy that a trainer applies: the one from its code, merged into ckpt.toml.
//
// Invariant: a ckpt.toml that can't be read or merged causes only a warning, and the last good policy stays.
class TrainerPolicy {
 public:
  using Warn = std::function<void(const std::string&)>;

  // Throws if `wanted` is not valid. It touches no file.
  TrainerPolicy(const Context& context, const Retention& wanted, Warn warn);

  const Retention& current() const { return current_; }
  bool is_merged() const { return !wanted_; }

  void reload();

  // The caller of these two holds the store lock.
  void merge(Catalog& catalog);
  void restore_file() const;

 private:
  const Context& context_;
  Warn warn_;
  std::optional<Settings> wanted_;  // The policy from the code, until it has been merged.
  Retention current_;
};

}  // namespace ckpt::internal
