#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "retention/decide.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

// What a prune would delete and keep, and why. It combines retention's verdict with the rules for folders
// that retention does not judge, such as leftovers. It is valid until the catalog changes.
class PrunePlan {
 public:
  // `writer_gone` means that the last trainer ran on this host, and is proven to have ended.
  PrunePlan(const Catalog& catalog, Retention policy, bool writer_gone);

  const std::vector<const Item*>& to_delete() const { return to_delete_; }  // Leftovers, then oldest first.
  std::vector<const Item*> relied_on(std::size_t at_most) const;            // Newest first.
  std::string reason(const Item& item) const;
  std::vector<std::string> warnings() const;

  // Returns null if there is none. retention/decide.hpp defines the term.
  const Item* sole_survivor() const { return sole_survivor_; }

 private:
  bool is_writer_dead(const Item& leftover) const;

  const Catalog& catalog_;
  Retention policy_;
  bool writer_gone_;
  bool has_good_ = false;
  std::int64_t newest_sequence_ = 0;
  std::vector<const Item*> candidates_;
  Verdict verdict_;
  const Item* sole_survivor_ = nullptr;
  std::vector<const Item*> to_delete_;
};

// This is one of PrunePlan::warnings().
std::string missing_metric_warning(const Retention& policy);

}  // namespace ckpt::internal
