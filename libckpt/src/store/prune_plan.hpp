#pragma once

#include <string>
#include <vector>

#include "store/catalog.hpp"

namespace ckpt::internal {

// Retention's verdict, and the rules for folders that retention has no say in. Valid until the catalog
// changes.
class PrunePlan {
 public:
  // `writer_gone`: a lock has proven that no trainer on this host has the store.
  PrunePlan(const Catalog& catalog, Retention policy, bool writer_gone);

  const std::vector<const Item*>& doomed() const { return doomed_; }  // oldest first
  std::vector<const Item*> relied_on(std::size_t at_most) const;      // newest first
  std::string reason(const Item& item) const;
  std::vector<std::string> warnings() const;

  // The one good live checkpoint that would be left, if the plan takes others and leaves only one.
  const Item* sole_survivor() const;

 private:
  bool is_writer_dead(const Item& leftover) const;

  const Catalog& catalog_;
  Retention policy_;
  bool writer_gone_;
  std::int64_t newest_sequence_ = 0;
  std::vector<const Item*> candidates_;
  Verdict verdict_;
  std::vector<const Item*> doomed_;
};

}  // namespace ckpt::internal
