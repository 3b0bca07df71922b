#pragma once

#include <memory>
#include <string>

#include "mirror/merge.hpp"

namespace ckpt::internal {

// Makes a directory the one writer of its mirror, and keeps the mirror's state and policy those of the
// directory.
//
// Invariant: it claims the mirror only after a merge has shown that the directory's line continues the
// mirror's, and it writes nothing more once it has seen a newer claim.
class Ownership {
 public:
  explicit Ownership(const Link& link);

  // These two follow merge_from_mirror(). The second is for `ckpt sync`, and goes on under the directory's
  // last claim.
  std::shared_ptr<MirrorScan> claim(const MirrorScan& scan, Merge how);
  void keep_last_claim(const MirrorScan& scan) { owner_ = scan.owner(); }
  bool has_last_claim(const MirrorScan& scan) const;

  // Throws a Refusal if another has taken over.
  void check(const Listing& listing) const;

  // The mirror has this directory's state, policy and later metrics, and the directory has the mirror's
  // changes.
  struct InStep {
    std::shared_ptr<MirrorScan> scan;
    std::unique_ptr<BothPlaces> both{};  // It shows uncommitted parts too.
    bool has_policy = false;  // If not, ckpt.toml is missing or has a fault, and nothing may be deleted.
  };
  InStep bring_in_step();

 private:
  // Returns the files that the mirror lacks, or has in an older version.
  Texts outdated_state(const MirrorScan& scan, const Catalog& local, bool& has_policy) const;
  Texts outdated_metrics(const MirrorScan& scan, const Catalog& both) const;

  const Link& link_;
  std::string place_;  // Begins the token of every claim from this directory.
  std::string owner_;  // Empty until it has claimed.
};

}  // namespace ckpt::internal
